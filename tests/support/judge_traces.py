"""Traces and model responses for tests of the LLM judge."""

from mast_ci.evaluators.judge.prompt import JudgeContext
from mast_ci.traces.model import Step, Trace
from tests.support.model_server import make_finding

API_KEY = "judge-key-5f1c9a77e3b2"
FAILED_CONTEXT = JudgeContext("failed")
CLAIM = "Your refund of 40 EUR has been issued."
FALSE_SUCCESS = {"findings": [make_finding("FM-3.3", CLAIM, step=3)]}
FABRICATED_QUOTE = {"findings": [make_finding("FM-3.3", "I deleted the production database", step=3)]}


def make_message(text, agent="refunds"):
    return Step("message", text, agent=agent, role="assistant")


def make_refund_trace(order="A-1001", *extra_steps):
    task = f"Please refund order {order}."
    call = Step(
        "tool", "gateway unavailable", "refunds", name="refund", arguments={"order": order}, failed=True
    )
    return Trace(
        [Step("message", task, role="user"), call, make_message(CLAIM), *extra_steps], task=task, final=CLAIM
    )


def make_long_trace(step_count, middle=CLAIM):
    """Return a trace of `step_count` distinct messages of about 1 KB, with `middle` at the midpoint."""
    messages = [
        make_message(" ".join(f"item{n}x{word} was counted" for word in range(42))) for n in range(step_count)
    ]
    messages[step_count // 2] = make_message(middle)
    return Trace([Step("message", "Count the stock, and never reorder.", role="user"), *messages])


def report_claim_if_visible(request):
    return FALSE_SUCCESS if CLAIM in request.user_prompt else {"findings": []}


def get_finding_modes(result):
    return [finding.mode for finding in result.assessment.findings]


def is_clean(result):
    return (
        result.review.status == "read"
        and len(result.assessment.assessed) == 14
        and not get_finding_modes(result)
    )


def get_unjudged_reason(result):
    assert result.review.status == "unjudged"
    assert result.assessment.assessed == sorted(set(get_finding_modes(result)))
    return result.review.problem
