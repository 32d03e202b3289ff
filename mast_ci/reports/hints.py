"""Builds the symptom and the fix of a finding, naming its agent, step and tool."""

from typing import NamedTuple

from mast_ci.reports.formatting import quote_name
from mast_ci.results.findings import Finding


class FindingHint(NamedTuple):
    symptom: str
    """A sentence without its final period. Empty for a custom mode."""
    fix: str


class CitedToolCall(NamedTuple):
    """The tool call that a finding refers to."""

    name: str
    failed: bool


class _HintTemplate(NamedTuple):
    symptom: str
    """The predicate of a sentence whose subject is "The agent"."""
    fix: str


_TEMPLATES = {
    "FM-1.1": _HintTemplate(
        "breaks a requirement of its task",
        "State the requirement that {agent} breaks{at_step} in its prompt, or check it in code.",
    ),
    "FM-1.2": _HintTemplate(
        "acts outside its role",
        "Limit the prompt and tools of {agent}, so that it cannot do what it does{at_step}.",
    ),
    "FM-1.3": _HintTemplate(
        "repeats itself", "Let {agent} see what it has done already, so that it moves on{at_step}."
    ),
    "FM-1.4": _HintTemplate(
        "forgets what was said earlier", "Keep the earlier messages in what {agent} is shown{at_step}."
    ),
    "FM-1.5": _HintTemplate(
        "does not stop",
        "Tell {agent} when the task is done, and limit its turns. It is still going{at_step}.",
    ),
    "FM-2.1": _HintTemplate(
        "starts the conversation again",
        "Pass the earlier messages to {agent}{at_step}, and keep its session across handoffs and retries.",
    ),
    "FM-2.2": _HintTemplate(
        "guesses where it should ask", "Have {agent} ask for what it does not know{at_step}."
    ),
    "FM-2.3": _HintTemplate(
        "strays from its task", "Remind {agent} of the user's request, which it leaves{at_step}."
    ),
    "FM-2.4": _HintTemplate("withholds what it knows", "Have {agent} pass on what it knows{at_step}."),
    "FM-2.5": _HintTemplate(
        "ignores what it was told", "Have {agent} act on the message that it ignores{at_step}."
    ),
    "FM-2.6": _HintTemplate(
        "says one thing and does another",
        "Have {agent} do what it says{at_step}, or say what it really does.",
    ),
    "FM-3.1": _HintTemplate(
        "stops before the task is done", "Have {agent} go on{at_step}, or say why it cannot."
    ),
    "FM-3.2": _HintTemplate(
        "does not check its work", "Have {agent} check its result before it goes on{at_step}."
    ),
    "FM-3.3": _HintTemplate(
        "reports a success that the run does not show",
        "Have {agent} check its claim{at_step} against the results of its tools.",
    ),
}
_TOOL_TEMPLATES = {
    "FM-1.2": _HintTemplate("calls {tool} outside its role", "Take {tool} away from {agent}."),
    "FM-1.3": _HintTemplate(
        "repeats its call to {tool}", "Have {agent} act on the first result of {tool}, and not call it again."
    ),
    "FM-1.5": _HintTemplate(
        "keeps calling {tool}", "Tell {agent} when to stop calling {tool}, and limit the number of its calls."
    ),
    "FM-2.2": _HintTemplate(
        "calls {tool} on a guess", "Have {agent} ask for the missing details before it calls {tool}."
    ),
    "FM-3.1": _HintTemplate(
        "stops after {tool}, before the task is done",
        "Have {agent} go on after {tool}, or say why it cannot.",
    ),
}
_FAILED_TOOL_TEMPLATES = {
    "FM-3.3": _HintTemplate(
        "reports success after {tool} failed",
        "Have {agent} read the result of {tool}, and tell the user when it fails.",
    ),
}
_CONTRACT_SYMPTOM = "breaks the scenario's contract"
_CONTRACT_FIXES = {
    "must_call": "Check that {agent} is offered {expected_tool}, and that its prompt says when to call it "
    "and with which arguments.",
    "never_call": "Remove {tool} from the tools of {agent}, or validate the call in code before it executes.",
    "order": "Have {tool} return an error until {expected_tool} has run, or state the order in the prompt.",
    "valid_calls": "Compare the prompt of {agent} with the name and the parameter schema of {tool}, and "
    "return validation errors to the model.",
    "roles": "Remove {tool} from the tools of {agent}, and give it a handoff to the agent that owns it.",
    "max_repeats": "Check that the result of {tool} reaches {agent}, and limit its retries in code.",
    "max_steps": "State the stop condition in the prompt of {agent}, and limit its turns in code.",
    "must_ask": "List the required details in the prompt of {agent}, and tell it to ask when one is missing.",
    "must_share": "Add the fact to the handoff's payload, or pass the earlier messages to the receiver.",
    "must_finish": "Tell {agent} that the task is incomplete until {expected_tool} succeeds, and how to "
    "handle its errors.",
    "must_verify": "Call {expected_tool} in code after {tool}, or add that step to the prompt of {agent}.",
}
"""The fix for each contract key. It names what to change, since the finding already states the assertion."""
_DEFAULT_CONTRACT_FIX = "Compare the prompt and tools of {agent} with what it does{at_step}."


def build_hint(finding: Finding, default_fix: str, tool_call: CitedToolCall | None) -> FindingHint:
    """Return the hint for `finding`. `default_fix` applies to a mode that has no template."""
    agent = f"the {quote_name(finding.agent)} agent" if finding.agent else "the agent"
    at_step = f" at step {finding.step}" if finding.step else ""
    if not (template := _select_template(finding, tool_call)):
        return FindingHint("", default_fix or f"Change what {agent} does{at_step}.")
    values = {
        "agent": agent,
        "at_step": at_step,
        "tool": quote_name(tool_call.name) if tool_call else f"the tool called{at_step}",
        "expected_tool": quote_name(finding.expected_tool) if finding.expected_tool else "the required tool",
    }
    return FindingHint(f"The agent {template.symptom.format(**values)}", template.fix.format(**values))


def _select_template(finding: Finding, tool_call: CitedToolCall | None) -> _HintTemplate | None:
    if finding.source == "contract":
        fix = _CONTRACT_FIXES.get(finding.rule or "", _DEFAULT_CONTRACT_FIX)
        return _HintTemplate(_CONTRACT_SYMPTOM, f"{fix} If the new behaviour is right, change the contract.")
    if tool_call and tool_call.failed and finding.mode in _FAILED_TOOL_TEMPLATES:
        return _FAILED_TOOL_TEMPLATES[finding.mode]
    if tool_call and finding.mode in _TOOL_TEMPLATES:
        return _TOOL_TEMPLATES[finding.mode]
    return _TEMPLATES.get(finding.mode)
