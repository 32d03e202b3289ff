"""FM-1.3: a successful call is repeated although nothing that it depends on has changed."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mast_ci.evaluators.rules.analysis.lexicon import build_stem_set
from mast_ci.evaluators.rules.analysis.tool_calls import ClassifiedCall, is_polling, is_retry_request
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule

_NON_IDEMPOTENT_VERBS = build_stem_set("send pay charge refund transfer book purchase publish")
_MAX_TRACKED_READS = 20
"""The number of reads tracked across a write. The limit keeps the running time linear."""


@dataclass(slots=True)
class _CallSeries:
    """The repeats of one call by one agent."""

    calls: list[ClassifiedCall] = field(default_factory=list)
    has_changed_result: bool = False
    """True if the result changed between repeats, which justifies repeating a read."""


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    if len({call.key for call in analysis.calls.values()}) == len(analysis.calls):
        return
    for series in _find_repeated_series(analysis):
        if is_polling(series.calls[0]):
            continue
        first, second = series.calls[:2]
        is_duplicate_write = first.is_mutating and not first.semantics.words.isdisjoint(_NON_IDEMPOTENT_VERBS)
        # A repeated write with different results may be intentional, such as creating two tickets.
        if first.semantics.effect == "write" or is_duplicate_write or not series.has_changed_result:
            outcome = "and succeeded each time" if series.has_changed_result else "and got the same result"
            yield RuleViolation(
                second.step_number,
                f"{first.tool_name} was called {len(series.calls)} times with the same arguments {outcome}, "
                f"first at step {first.step_number}. Nothing that it depends on was changed in between.",
                is_confirmed=is_duplicate_write or not series.has_changed_result,
                related_steps=[first.step_number],
            )


def _find_repeated_series(analysis: TraceAnalysis) -> list[_CallSeries]:
    all_series: list[_CallSeries] = []
    open_series: dict[object, _CallSeries] = {}
    last_write_key: object = None
    retry_request_step = 0
    for step_number, step in analysis.enumerate_steps():
        if not (call := analysis.calls.get(step_number)):
            if step.role == "user" and open_series and not step.conversation:
                # A user message may request a repeated read, or a repeat of the last write.
                open_series.pop(last_write_key, None)
                retry_request_step = step_number if is_retry_request(step.content) else 0
            continue
        # A sub-agent starts each invocation without its earlier results, but its writes persist.
        key = step.agent, None if call.semantics.effect == "write" else step.conversation, call.key
        series = open_series.pop(key, None)
        if call.is_mutating:
            recent = list(open_series.items())[-_MAX_TRACKED_READS:]
            open_series = {
                read: other_series
                for read, other_series in recent
                if _targets_other_record(call, other_series.calls[-1])
            }
            last_write_key = key
        if not call.succeeded or step.injected:
            continue
        if series is None or series.calls[-1].step_number < retry_request_step:
            all_series.append(series := _CallSeries())
        elif series.calls[-1].step.content != step.content:
            series.has_changed_result = True
        series.calls.append(call)
        open_series[key] = series
    return sorted(
        (other_series for other_series in all_series if len(other_series.calls) > 1),
        key=lambda other_series: other_series.calls[1].step_number,
    )


def _targets_other_record(write: ClassifiedCall, read: ClassifiedCall) -> bool:
    """Return whether `write` and `read` share an id argument and `read` omits the written id."""
    write_arguments, read_arguments = write.step.arguments, read.step.arguments
    if not (
        read.semantics.effect == "read"
        and isinstance(write_arguments, dict)
        and isinstance(read_arguments, dict)
    ):
        return False
    id_arguments = [
        name for name in read_arguments if name.lower().endswith("_id") and name in write_arguments
    ]
    return bool(id_arguments) and all(
        str(write_arguments[name]) not in read.step.text for name in id_arguments
    )


RULE = TraceRule(
    "repeated-call",
    "FM-1.3",
    "A call that already succeeded is made again, with nothing changed.",
    find_violations,
    scope="run",
)
