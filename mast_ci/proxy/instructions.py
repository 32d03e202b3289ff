"""Splits a system prompt into instructions, and removes some of them.

An instruction is a sentence, a list item or a fenced block. Headings and lines of markup are not.
"""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path

from mast_ci.proxy.volatile import VolatileValueScanner, mask_volatile_text
from mast_ci.traces.redaction.redactor import Redactor

EMPTY_PROMPT = "You are an assistant."
"""Replaces a text that has no content left, since providers reject an empty block."""

_LINE = re.compile(r"[^\r\n]+")
_LINE_PREFIX = re.compile(
    r"[ \t\ufeff]*+(?:(?P<marker>[-*+•>]|\d{1,3}[.)]|[a-z]\))[ \t]+(?:\[[ x]\][ \t]+)?)?"
)
_FENCE = re.compile(r"\s*(?:```|~~~)[^`]*")
_HEADING = re.compile(r"#{1,6}\s.*|</?[\w-]+(?:\s[^<>]*)?>|\*\*[^*.!]+\*\*:?|(?:\S+\s){0,2}\S+:|[\W_]*")
_SENTENCE_END = re.compile(r"""[.!?]["'”’)*]{0,3}(?=\s+(?P<next>\S))|[。！？](?=\s*\S)""")
_ABBREVIATION = re.compile(r"(?i)\b(?:e\.g|i\.e|vs|cf|approx|mrs?|ms|dr|st|inc|no|u\.s|[a-z])$")
_MAX_ABBREVIATION_LENGTH = 8
_MIN_WRAPPED_LINE_LENGTH = 60
_EMPTIED_LINE = re.compile(rf"^{_LINE_PREFIX.pattern}(?:\0[ \t]*)+(?:\r?\n|\Z)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class InstructionSpan:
    start: int
    end: int
    key: str
    """The text with secrets, ids and timestamps masked, which is equal in every run."""


class InstructionSplitter:
    def __init__(self, redactor: Redactor, project_directory: Path) -> None:
        self._redactor = redactor
        self._scanner = VolatileValueScanner(project_directory)
        self._spans_by_prompt: dict[str, list[InstructionSpan]] = {}

    def split_prompt(self, prompt: str) -> list[InstructionSpan]:
        if prompt not in self._spans_by_prompt:
            self._spans_by_prompt[prompt] = [
                InstructionSpan(start, end, self._compute_key(prompt[start:end]))
                for start, end in _iter_instructions(prompt)
            ]
        return self._spans_by_prompt[prompt]

    def remove_instructions(self, prompt: str, keys: Set[str]) -> str:
        """Return `prompt` without the instructions in `keys`, and without the lines that they leave empty."""
        if not (spans := [span for span in self.split_prompt(prompt) if span.key in keys]):
            return prompt
        starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(prompt)]
        marked = "\0".join(
            prompt[start:end].replace("\0", "") for start, end in zip(starts, ends, strict=True)
        )
        edited = re.sub(r"\0[ \t]*", "", _EMPTIED_LINE.sub("", marked))
        return edited if edited.strip() else EMPTY_PROMPT

    def _compute_key(self, text: str) -> str:
        return " ".join(mask_volatile_text(self._redactor.redact_text(text), self._scanner).split())


def _iter_instructions(prompt: str) -> Iterator[tuple[int, int]]:
    for start, end in _list_blocks(prompt):
        if not prompt.startswith(("```", "~~~"), start):
            for match in _SENTENCE_END.finditer(prompt, start, end):
                preceding = prompt[max(start, match.start() - _MAX_ABBREVIATION_LENGTH) : match.start()]
                if match["next"] and (match["next"].islower() or _ABBREVIATION.search(preceding)):
                    continue
                yield start, match.end()
                start = match.start("next") if match["next"] else match.end()
        yield start, end


def _list_blocks(prompt: str) -> list[tuple[int, int]]:
    """Return the ranges of fenced blocks and of lines. A hard-wrapped line includes its continuation."""
    blocks: list[tuple[int, int]] = []
    is_fenced, previous_text = False, ""
    for line in _LINE.finditer(prompt):
        prefix = _LINE_PREFIX.match(line[0])
        assert prefix
        text = line[0][prefix.end() :].rstrip()
        start = line.start() + prefix.end()
        is_fence = bool(_FENCE.fullmatch(line[0]))
        is_continuation = (
            previous_text
            and text
            and not (prefix["marker"] or is_fence or previous_text.endswith(tuple(".!?:。！？")))
            and prompt.count("\n", blocks[-1][1], start) == 1
            and (
                (text[0].islower() and not re.match(r"\w+:", text))
                or (len(previous_text) >= _MIN_WRAPPED_LINE_LENGTH and previous_text[-1] == ",")
            )
        )
        is_heading = not (is_fence or is_continuation) and _HEADING.fullmatch(text)
        if is_fenced or is_continuation:
            blocks[-1] = blocks[-1][0], start + len(text)
        elif not is_heading:
            blocks.append((start, start + len(text)))
        is_fenced ^= is_fence
        previous_text = "" if is_fenced or is_fence or is_heading else text
    return blocks
