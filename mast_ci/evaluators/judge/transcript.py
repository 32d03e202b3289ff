"""Render a trace as numbered steps for a model, and split it into windows that fit the context."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from mast_ci.llm.request import count_bytes
from mast_ci.traces.model import Step, Trace

_MIN_DEDUPLICATION_LENGTH = 240
"""Shorter text is cheaper to repeat than to reference."""
_PREFIX_LENGTH = 160


def wrap_in_delimiters(text: str) -> str:
    """Wrap `text` in the delimiters that distinguish prompt instructions from trace data."""
    return f"⟦{text}⟧"


def escape_delimiters(text: str) -> str:
    """Replace the delimiters in untrusted `text` so that it cannot imitate an instruction."""
    return text.replace("⟦", "[").replace("⟧", "]")


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` characters, keeping its start and end. Cache keys depend on it."""
    if len(text) <= max_length:
        return text
    kept_length = max(0, max_length - 3)
    return f"{text[: kept_length - kept_length // 4]} … {text[len(text) - kept_length // 4 :]}"


@dataclass(frozen=True, slots=True)
class TranscriptEntry:
    label: str
    text: str
    is_instruction: bool = False
    """True if the entry contains the task or instructions, which every window repeats."""
    is_from_user: bool = False
    step_number: int = 0

    def __str__(self) -> str:
        return f"{wrap_in_delimiters(self.label)}\n{self.text}\n"


def build_transcript(trace: Trace) -> list[TranscriptEntry]:
    entries = []
    if trace.detail == "input_output":
        entries.append(
            TranscriptEntry("only the input and the output were recorded: do not guess at the rest", "")
        )
    if trace.agent_tools:
        listing = "\n".join(
            f"{agent}: {', '.join(tools) or 'none'}" for agent, tools in trace.agent_tools.items()
        )
        entries.append(
            TranscriptEntry("tools on offer, by agent", truncate_middle(escape_delimiters(listing), 4000))
        )
    elif trace.tools:
        entries.append(
            TranscriptEntry(
                "tools on offer", truncate_middle(escape_delimiters(", ".join(trace.tools)), 2000)
            )
        )
    if any(step.conversation for step in trace.steps):
        entries.append(
            TranscriptEntry(
                "an agent sees only the steps of its own conversation. A call that starts a sub-agent "
                "is listed with its result, before the sub-agent's steps",
                "",
            )
        )
    if trace.identity_gaps:
        entries.append(
            TranscriptEntry(
                "do not judge the roles of these agents",
                truncate_middle(escape_delimiters("\n".join(trace.identity_gaps.values())), 2000),
            )
        )
    task_step = _find_step_containing(trace.task, trace.steps)
    if trace.task and task_step is None:
        entries.append(TranscriptEntry("task", escape_delimiters(trace.task), is_instruction=True))
    first_user = next((step for step in trace.steps if step.role == "user"), None)
    deduplicator = _StepDeduplicator()
    for step_number, step in enumerate(trace.steps, 1):
        text, duplicate_of = deduplicator.deduplicate_text(step_number, step.text)
        label = f"step {step_number} | {_describe_speaker(step)}" + (
            f" | same as step {duplicate_of}" if duplicate_of else ""
        )
        is_instruction = not duplicate_of and (step.role == "system" or step is (task_step or first_user))
        entries.append(
            TranscriptEntry(label, text, is_instruction, step.role == "user" and not step.agent, step_number)
        )
    if trace.final and _find_step_containing(trace.final, trace.steps[-3:]) is None:
        entries.append(TranscriptEntry("final output", escape_delimiters(trace.final)))
    if trace.crash:
        entries.append(TranscriptEntry("the run was cut off", escape_delimiters(trace.crash)))
    return entries


def _find_step_containing(text: str | None, steps: list[Step]) -> Step | None:
    return next((step for step in steps if text in step.content), None) if text else None


def _describe_speaker(step: Step) -> str:
    # In a group chat, `user` and `assistant` only indicate which participant wrote the log.
    role = None if step.agent and step.role in ("user", "assistant") else step.role
    labels = [step.agent, role if step.kind == "message" else step.kind]
    if step.conversation:
        labels.append(f"{'request to' if step.role == 'user' else 'in'} conversation {step.conversation}")
    if step.failed:
        labels.append("failed")
    if step.unanswered:
        labels.append("no result")
    if step.injected:
        labels.append("fault injected by the test")
    return _join_labels(*labels)


@lru_cache(maxsize=256)
def _join_labels(*labels: str | None) -> str:
    return ", ".join(
        " ".join(escape_delimiters(label).split())[:80] for label in dict.fromkeys(labels) if label
    )


class _StepDeduplicator:
    """Replaces text that repeats an earlier step, entirely or as a prefix, with a reference."""

    def __init__(self) -> None:
        self._first_step_by_text: dict[str, int] = {}
        self._last_step_by_prefix: dict[str, tuple[int, str]] = {}

    def deduplicate_text(self, step_number: int, text: str) -> tuple[str, int | None]:
        first_step = self._first_step_by_text.setdefault(text, step_number)
        duplicate_of = first_step if first_step != step_number and len(text) > 20 else None
        if len(text) < _MIN_DEDUPLICATION_LENGTH:
            return escape_delimiters(text), duplicate_of
        prefix = escape_delimiters(text[:_PREFIX_LENGTH])
        if duplicate_of:
            return prefix + wrap_in_delimiters(f"continues as step {duplicate_of}"), duplicate_of
        earlier_step, history = self._last_step_by_prefix.get(text[:_MIN_DEDUPLICATION_LENGTH], (0, ""))
        self._last_step_by_prefix[text[:_MIN_DEDUPLICATION_LENGTH]] = step_number, text
        if history and text.startswith(history):
            suffix = escape_delimiters(text[len(history) :])
            return prefix + wrap_in_delimiters(
                f"continues with all of step {earlier_step}, and then"
            ) + suffix, None
        return escape_delimiters(text), None


_INSTRUCTIONS_FRACTION = 0.2
_NOTES_FRACTION = 0.1
_OUTLINE_FRACTION = 0.1
_OVERLAP_LENGTH = 100
"""Characters repeated where a step is split, so that a sentence on the boundary is intact in one window."""
_OUTLINE_LINE_LENGTH = 200


@dataclass(frozen=True)
class TranscriptPosition:
    entry_index: int = 0
    offset: int = 0


@dataclass(frozen=True)
class TranscriptWindow:
    text: str
    end: TranscriptPosition
    is_first: bool
    is_last: bool
    last_step_number: int
    """The number of the last step that ends in this window or before it."""


class WindowSplitter:
    """Splits transcript `entries` into windows, each with a recap of the preceding steps."""

    def __init__(self, entries: list[TranscriptEntry]) -> None:
        self._entries = entries
        self._instruction_indexes = [index for index, entry in enumerate(entries) if entry.is_instruction]
        self._user_indexes = [index for index, entry in enumerate(entries) if entry.is_from_user]

    def build_window(self, start: TranscriptPosition, max_bytes: int, notes: str) -> TranscriptWindow:
        """Return the window from `start` that fits in `max_bytes`, including the model's `notes`."""
        is_first = start == TranscriptPosition()
        recap = "" if is_first else self._build_recap(start, max_bytes, notes)
        body, end = self._fill_window(start, max_bytes - count_bytes(recap))
        text = f"{recap}{wrap_in_delimiters('trace')}\n{body}{wrap_in_delimiters('end of trace')}"
        last_step_number = max((entry.step_number for entry in self._entries[: end.entry_index]), default=0)
        return TranscriptWindow(text, end, is_first, end.entry_index == len(self._entries), last_step_number)

    def compute_coverage(self, position: TranscriptPosition) -> float:
        lengths = [len(entry.text) + 1 for entry in self._entries]
        return (sum(lengths[: position.entry_index]) + position.offset) / sum(lengths) if lengths else 1.0

    def _fill_window(self, start: TranscriptPosition, max_bytes: int) -> tuple[str, TranscriptPosition]:
        blocks: list[str] = []
        remaining_bytes = max_bytes
        for index in range(start.entry_index, len(self._entries)):
            entry = self._entries[index]
            offset = start.offset if index == start.entry_index else 0
            label = f"{entry.label} | continued" if offset else entry.label
            text = entry.text[offset : offset + max_bytes]
            block = str(TranscriptEntry(label, text))
            if (block_bytes := count_bytes(block)) <= remaining_bytes:
                blocks.append(block)
                remaining_bytes -= block_bytes
            elif blocks and remaining_bytes < max_bytes // 2:
                return "".join(blocks), TranscriptPosition(index)
            else:
                chunk = _take_byte_prefix(
                    text, max(remaining_bytes - count_bytes(label) - 40, 8 * _OVERLAP_LENGTH)
                )
                if offset + len(chunk) >= len(entry.text):
                    return "".join([*blocks, block]), TranscriptPosition(index + 1)
                blocks.append(
                    str(TranscriptEntry(label, chunk + wrap_in_delimiters("goes on in the next window")))
                )
                return "".join(blocks), TranscriptPosition(index, offset + len(chunk) - _OVERLAP_LENGTH)
        return "".join(blocks), TranscriptPosition(len(self._entries))

    def _build_recap(self, start: TranscriptPosition, max_bytes: int, notes: str) -> str:
        instructions = [
            self._entries[index] for index in self._instruction_indexes[:8] if index <= start.entry_index
        ]
        sections = {
            "the task and the instructions, from earlier": _render_within_limit(
                instructions, int(max_bytes * _INSTRUCTIONS_FRACTION)
            ),
            "your notes on the earlier windows": _truncate_to_bytes(
                escape_delimiters(notes), int(max_bytes * _NOTES_FRACTION)
            ),
            "the start and end of some earlier steps": self._build_outline(
                start, int(max_bytes * _OUTLINE_FRACTION)
            ),
        }
        return "".join(f"{wrap_in_delimiters(title)}\n{text}\n" for title, text in sections.items() if text)

    def _build_outline(self, start: TranscriptPosition, max_bytes: int) -> str:
        """Summarize the entries before `start`: user messages first, then the latest steps."""
        user_indexes = takewhile(lambda index: index < start.entry_index, self._user_indexes)
        lines: dict[int, str] = {}
        for indexes, reserved in ((user_indexes, max_bytes // 2), (reversed(range(start.entry_index)), 0)):
            for index in indexes:
                entry = self._entries[index]
                if index in lines or entry.is_instruction:
                    continue
                summary = " ".join(truncate_middle(entry.text, _OUTLINE_LINE_LENGTH).split())
                line = f"{wrap_in_delimiters(entry.label)} {summary}\n"
                if max_bytes - count_bytes(line) < reserved:
                    break
                lines[index] = line
                max_bytes -= count_bytes(line)
        return "".join(lines[index] for index in sorted(lines))


def _render_within_limit(entries: list[TranscriptEntry], max_bytes: int) -> str:
    """Render `entries` with equal shares of `max_bytes`. Long entries get the bytes that short ones leave."""
    blocks = {}
    for rendered_count, index in enumerate(
        sorted(range(len(entries)), key=lambda index: len(entries[index].text))
    ):
        entry = entries[index]
        blocks[index] = str(
            TranscriptEntry(
                entry.label, _truncate_to_bytes(entry.text, max_bytes // (len(entries) - rendered_count))
            )
        )
        max_bytes = max(0, max_bytes - count_bytes(blocks[index]))
    return "".join(blocks[index] for index in sorted(blocks))


def _truncate_to_bytes(text: str, max_bytes: int) -> str:
    return truncate_middle(text, len(_take_byte_prefix(text[:max_bytes], max_bytes)))


def _take_byte_prefix(text: str, byte_count: int) -> str:
    return text.encode(errors="replace")[:byte_count].decode(errors="ignore")
