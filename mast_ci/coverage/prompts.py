"""Numbers the instructions of a suite's system prompts, and maps them back to the prompts' text."""

from collections.abc import Iterable, Sequence

from mast_ci.proxy.instructions import InstructionSplitter
from mast_ci.results.coverage import CoveredPrompt, PromptSegment


class InstructionIndex:
    """An instruction that occurs in several prompts has one index, and a mutant lacks it in all of them."""

    def __init__(self, splitter: InstructionSplitter) -> None:
        self._splitter = splitter
        self._indices: dict[str, int] = {}
        self._prompts: list[str] = []
        self.texts: list[str] = []

    def add_prompts(self, prompts: Iterable[str]) -> None:
        """Add the instructions of `prompts`, and keep each prompt that has a new one."""
        for prompt in prompts:
            previous_count = len(self.texts)
            for span in self._splitter.split_prompt(prompt):
                if span.key not in self._indices:
                    self._indices[span.key] = len(self.texts)
                    self.texts.append(" ".join(prompt[span.start : span.end].split()))
            if len(self.texts) > previous_count:
                self._prompts.append(prompt)

    def find_indices(self, prompts: Iterable[str]) -> frozenset[int]:
        keys = {span.key for prompt in prompts for span in self._splitter.split_prompt(prompt)}
        return frozenset(self._indices[key] for key in keys & self._indices.keys())

    def get_keys(self, indices: frozenset[int]) -> frozenset[str]:
        return frozenset(key for key, index in self._indices.items() if index in indices)

    def build_prompts(self, selected_indices: Sequence[int]) -> list[CoveredPrompt]:
        """Return the prompts with a selected instruction. A segment indexes `selected_indices`."""
        positions = {index: position for position, index in enumerate(selected_indices)}
        covered_prompts = []
        for prompt in self._prompts:
            segments, offset = [], 0
            for span in self._splitter.split_prompt(prompt):
                if (position := positions.get(self._indices[span.key])) is not None:
                    segments.append(PromptSegment(text=prompt[offset : span.start]))
                    segments.append(PromptSegment(text=prompt[span.start : span.end], instruction=position))
                    offset = span.end
            if segments:
                segments.append(PromptSegment(text=prompt[offset:]))
                covered_prompts.append(
                    CoveredPrompt(segments=[segment for segment in segments if segment.text])
                )
        return covered_prompts
