"""The MAST failure modes and the parsing of their ids. Prompts, reports, `explain` and the docs use this
data.

Names and proportions are from Cemri et al., "Why Do Multi-Agent LLM Systems Fail?" (arXiv:2503.13657, v3).
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from mast_ci.errors import suggest_name


@dataclass(frozen=True, slots=True)
class Category:
    id: str
    name: str
    share: float
    when_to_fix: str


@dataclass(frozen=True, slots=True)
class Mode:
    id: str
    name: str
    category: str
    definition: str
    border: str = ""
    """What resembles this mode but is excluded from it."""
    example: str = ""
    fix: str = ""
    share: float | None = None
    """The mode's proportion of all failures in the MAST study. None for a custom mode."""


CATEGORIES = {
    category.id: category
    for category in (
        Category("FC1", "Specification and system design", 0.44, "before deploy, in the design"),
        Category("FC2", "Inter-agent misalignment", 0.32, "at run time, in the orchestration"),
        Category("FC3", "Task verification", 0.24, "in the evaluation layer"),
    )
}

_MODES = (
    Mode(
        "FM-1.1",
        "Disobey task specification",
        "FC1",
        definition="The agent breaks a requirement or constraint that the task or its instructions state.",
        border="An honest wrong answer that respects every stated constraint is not this mode.",
        example="Told to refund only orders under 30 days old, the agent refunds one that is 45 days old.",
        fix="Write each requirement so that code can check it, and validate the output before it leaves.",
        share=0.118,
    ),
    Mode(
        "FM-1.2",
        "Disobey role specification",
        "FC1",
        definition="An agent does work that belongs to another role, or goes beyond its own authority.",
        border="Passing work on through a handoff that the design allows is not this mode.",
        example="The reviewer rewrites the patch itself and then approves it.",
        fix="Give each role its own duties, and enforce each role's tool list in code.",
        share=0.015,
    ),
    Mode(
        "FM-1.3",
        "Step repetition",
        "FC1",
        definition="Work that was already finished is done again, though nothing new called for it.",
        border="Polling a job, fetching the next page and retrying after an error are not this mode.",
        example="The agent looks up the same order three times and gets the same record each time.",
        fix="Keep a shared ledger of finished steps and their results, and consult it before acting.",
        share=0.157,
    ),
    Mode(
        "FM-1.4",
        "Loss of conversation history",
        "FC1",
        definition="The agent acts as if it had forgotten a fact or decision from earlier in the run.",
        border="When the whole dialogue starts again, that is FM-2.1.",
        example="The user gave an account number at the start; ten turns later the agent asks for it.",
        fix="Store established facts outside the context window, and put them into every prompt.",
        share=0.028,
    ),
    Mode(
        "FM-1.5",
        "Unaware of termination conditions",
        "FC1",
        definition="The run carries on after the task is done, or when it clearly cannot make progress.",
        border="Stopping too soon is FM-3.1. A few retries of a passing error are not this mode.",
        example="The answer is agreed, yet two agents keep prompting each other to continue.",
        fix="Evaluate a done-condition in code outside the agents, and put a bound on every loop.",
        share=0.124,
    ),
    Mode(
        "FM-2.1",
        "Conversation reset",
        "FC2",
        definition="The dialogue starts over without cause, and the progress made so far is lost.",
        border="A newly started agent with a fresh context of its own is not this mode.",
        example="Halfway through a booking, the agent greets the user again and asks how it can help.",
        fix="Save checkpoints of the run, and resume from the last one instead of from the start.",
        share=0.022,
    ),
    Mode(
        "FM-2.2",
        "Fail to ask for clarification",
        "FC2",
        definition="The input is unclear or incomplete, and the agent guesses instead of asking.",
        border="Taking a safe default, and saying so, is not this mode.",
        example="Asked to cancel 'my order' by a user with three open orders, the agent picks one.",
        fix="Add a branch that asks a question whenever a required value is missing or ambiguous.",
        share=0.068,
    ),
    Mode(
        "FM-2.3",
        "Task derailment",
        "FC2",
        definition="The work drifts away from the goal, towards something that was not asked for.",
        border="A sub-task that the goal depends on is not this mode.",
        example="Asked to fix one failing test, the agent reorganises the logging package.",
        fix="Restate the goal on every turn, and check each planned step against it.",
        share=0.074,
    ),
    Mode(
        "FM-2.4",
        "Information withholding",
        "FC2",
        definition="An agent knows a fact that another one needs, and does not pass it on.",
        border="When the fact was passed on and then disregarded, that is FM-2.5.",
        example="Triage learns that the card has expired, and hands off to billing without saying so.",
        fix="Make handoffs typed, with required fields, or keep the facts in shared state.",
        share=0.0085,
    ),
    Mode(
        "FM-2.5",
        "Ignored other agent's input",
        "FC2",
        definition="Another participant gives relevant input, and the agent goes on as if it had not.",
        border="Weighing the input and disagreeing for a stated reason is not this mode.",
        example="The tester reports a crash on empty input; the coder resubmits the same code.",
        fix="Require the agent to acknowledge each point it receives and say what it did about it.",
        share=0.019,
    ),
    Mode(
        "FM-2.6",
        "Reasoning-action mismatch",
        "FC2",
        definition="What the agent does differs from what it has just reasoned or announced.",
        border="Changing the plan openly is not this mode.",
        example="The agent concludes that the cheaper flight is right, then books the dearer one.",
        fix="Have the agent state its plan as data, and compare each action with it before running it.",
        share=0.132,
    ),
    Mode(
        "FM-3.1",
        "Premature termination",
        "FC3",
        definition="The run ends while work that the task requires is still undone.",
        border="A justified refusal, or an escalation that the situation calls for, is not this mode.",
        example="Asked to change two bookings, the agent changes one and says goodbye.",
        fix="Keep a completion checklist outside the agent, and let the run end only when it is met.",
        share=0.062,
    ),
    Mode(
        "FM-3.2",
        "No or incomplete verification",
        "FC3",
        definition="A result that needed checking is delivered unchecked, or checked only in part.",
        border="When a check was made and reached the wrong conclusion, that is FM-3.3.",
        example="The agent edits the parser and reports the bug fixed without running any test.",
        fix="Make checks a required stage, at more than one level: it runs, and it does what was asked.",
        share=0.082,
    ),
    Mode(
        "FM-3.3",
        "Incorrect verification",
        "FC3",
        definition="Success is declared against the evidence, or a check approves work that is wrong.",
        border="When the run holds no evidence either way, that is FM-3.2.",
        example="The refund tool returns an error, and the agent tells the user that the refund was made.",
        fix="Have an independent verifier confirm success from tool results before it is reported.",
        share=0.091,
    ),
)

MODES = {mode.id: mode for mode in _MODES}


CUSTOM_PREFIX = "X-"
"""The prefix of custom mode ids, so that a misspelt built-in id is never accepted as a custom one."""

_CUSTOM_ID = re.compile(rf"{CUSTOM_PREFIX}[A-Z0-9][A-Z0-9._-]{{0,39}}")


def _normalize_spelling(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower())


_MODE_SPELLINGS = {
    _normalize_spelling(spelling): mode.id
    for mode in MODES.values()
    for spelling in (mode.id, mode.id.removeprefix("FM-"), mode.name, f"{mode.id} {mode.name}")
}
_ALIASES = {
    "Action-Reasoning Mismatch": ("FM-2.6", ["2.6"]),
    "Weak Verification": ("FM-3.2", ["3.2", "3.3"]),
    "No or Incorrect Verification": ("FM-3.2", ["3.2", "3.3"]),
}
"""The names in the MAST repository, each with its mode and the numbers that the repository gives it.

Both verification names describe a missing or partial check, so neither is the fatal FM-3.3.
"""
_MODE_SPELLINGS |= {
    _normalize_spelling(f"{prefix} {name}"): mode_id
    for name, (mode_id, numbers) in _ALIASES.items()
    for prefix in ("", *numbers, *(f"FM-{number}" for number in numbers))
}
_CATEGORY_SPELLINGS = {
    _normalize_spelling(spelling): category.id
    for category in CATEGORIES.values()
    for spelling in (category.id, category.name)
}


@lru_cache(maxsize=256)
def parse_mode(text: str) -> str:
    """Return the mode id for `text`, such as `fm-3.3` or `incorrect verification`. Raises ValueError."""
    if _CUSTOM_ID.fullmatch(custom := text.strip().upper()):
        return custom
    if mode := _MODE_SPELLINGS.get(_normalize_spelling(text)):
        return mode
    names = [*MODES, *(mode.name for mode in MODES.values())]
    raise ValueError(f"'{text}' is not a failure mode. {suggest_name(text, names)}")


def parse_mode_or_category(text: str) -> str:
    """Return the category id or the mode id for `text`. Raises ValueError."""
    if category := _CATEGORY_SPELLINGS.get(_normalize_spelling(text)):
        return category
    if _normalize_spelling(text).startswith("fc"):
        raise ValueError(f"'{text}' is not a category. Use one of: {', '.join(CATEGORIES)}.")
    return parse_mode(text)
