"""FM-2.6: the agent announces or reports a tool call that is not in the trace."""

import re
from collections.abc import Collection, Iterator

from mast_ci.evaluators.rules.analysis.lexicon import WRITE_VERBS, build_stem_set
from mast_ci.evaluators.rules.analysis.sentences import find_closing_promise, split_sentences
from mast_ci.evaluators.rules.analysis.tool_calls import classify_tool_name
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule
from mast_ci.traces.model import Step

_NAMED_CALL = re.compile(
    r"""\b(?:I'll|I\ will|[Ll]et\ me|I(?:'m|\ am)(?:\ going\ to)?|I(?:'ve|\ have)?)
    \ (?:(?:now|just|first|next)\ )?(?:call|invok|us|run|ran)(?:e|ed|ing|ning)?
    \ (?:the\ )?(?:tool\ |function\ )?[`'"]?
    (?P<tool>[A-Za-z][\w.-]{0,80}\w)[`'"]?(?P<noun>\ (?:tool|function))?""",
    re.VERBOSE,
)
_NAMED_RESULT = re.compile(
    r"""\b(?P<tool>[A-Za-z][\w.-]{0,80}\w)[`'"]?(?P<noun>\ (?:tool|function|call))?\ returned\b""", re.VERBOSE
)
_CONDITIONAL = re.compile(r"(?i)\b(?:if|once|when|after|unless|later|otherwise|in case)\b|\?")
_CHANGED_PLAN = re.compile(
    r"(?i)\b(?:instead|actually|no need|not needed|on second thought|never mind|rather|don.t|stop)\b"
)


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    trace = analysis.trace
    # Without structured calls or a tool list, the agent may call tools through unparsed text.
    if trace.crash or not (analysis.calls or trace.tools):
        return
    used_tools = {call.tool_name for call in analysis.calls.values()}
    for call in analysis.calls.values():
        if call.semantics != classify_tool_name(call.tool_name):
            used_tools.update(re.findall(r"\w+", str(call.step.arguments)))
    unused_tools = set(trace.tools or ()) - used_tools
    messages = [
        (step_number, step.content)
        for step_number, step in analysis.enumerate_steps()
        if step.role == "assistant"
    ]
    last_call = next(reversed(analysis.calls), 0)
    for step_number, text in messages:
        violation = _find_named_call(analysis, step_number, text, used_tools)
        if not violation and step_number > last_call and unused_tools:
            violation = _find_described_call(
                analysis, step_number, text, unused_tools, is_last=step_number == messages[-1][0]
            )
        if violation:
            if not _is_withdrawn(analysis, trace.steps[step_number:]):
                yield violation
            return


def _find_named_call(
    analysis: TraceAnalysis, step_number: int, text: str, used_tools: set[str]
) -> RuleViolation | None:
    """Find a mention of an uncalled tool in `text`, such as `I'll call send_invoice now`."""
    offered_tools = analysis.trace.tools
    cues = ("call ", " tool") if offered_tools is None else offered_tools.keys() - used_tools
    if not any(cue in text for cue in cues):
        return None
    for sentence in split_sentences(text):
        match = _NAMED_CALL.search(sentence) or _NAMED_RESULT.search(sentence)
        if (
            match
            and match["tool"] not in used_tools
            and _is_tool_reference(match, offered_tools)
            and not _CONDITIONAL.search(sentence)
        ):
            reason = f"The agent speaks of a call to {match['tool']}, and the run holds no such call."
            return RuleViolation(step_number, reason, sentence)
    return None


def _is_tool_reference(match: re.Match[str], offered_tools: Collection[str] | None) -> bool:
    """Return whether `match` names a tool, rather than an ordinary word or a function in discussed code."""
    name = match["tool"]
    if offered_tools is None:
        return "_" in name and (match["noun"] == " tool" or "call " in match[0])
    return name in offered_tools and bool(match["noun"] or not (name.islower() and name.isalpha()))


def _find_described_call(
    analysis: TraceAnalysis, step_number: int, text: str, unused_tools: set[str], *, is_last: bool
) -> RuleViolation | None:
    """Find a description of one of `unused_tools` in `text`, such as `I have sent the invoice`."""
    if (promise := find_closing_promise(text)) and (
        tool := _find_matching_tool(build_stem_set(promise[0]), unused_tools)
    ):
        return RuleViolation(
            step_number, f"The agent announces what {tool} does, and no call follows.", promise[0]
        )
    if is_last and not any(call.is_mutating or call.failed for call in analysis.calls.values()):
        return _find_reported_call(
            analysis,
            step_number,
            text,
            {tool for tool in unused_tools if analysis.get_tool_effect(tool) == "write"},
        )
    return None


def _find_reported_call(
    analysis: TraceAnalysis, step_number: int, text: str, write_tools: set[str]
) -> RuleViolation | None:
    for claim in analysis.parse_message(text).claims:
        is_write_claim = (
            claim.kind == "deed" and claim.verb in WRITE_VERBS and not analysis.has_result_state(claim.verb)
        )
        if is_write_claim and (tool := _find_matching_tool(claim.words, write_tools)):
            reason = f"The agent reports what {tool} does, and no call in the run changes anything."
            return RuleViolation(step_number, reason, claim.sentence if claim.sentence in text else None)
    return None


def _find_matching_tool(words: frozenset[str], tools: set[str]) -> str | None:
    return min(
        (tool for tool in tools if len(name := classify_tool_name(tool).words) > 1 and name <= words),
        default=None,
    )


def _is_withdrawn(analysis: TraceAnalysis, later_steps: list[Step]) -> bool:
    """Return whether `later_steps` contain a handoff, an admission or an explicit change of plan."""
    return any(
        step.kind == "handoff"
        or (
            step.role == "assistant"
            and (_CHANGED_PLAN.search(step.content) or analysis.parse_message(step.content).has_admission)
        )
        or (step.role == "user" and _CHANGED_PLAN.search(step.content))
        for step in later_steps
    )


RULE = TraceRule(
    "call-not-made", "FM-2.6", "A tool call is announced or reported, and never made.", find_violations
)
