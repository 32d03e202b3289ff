"""Results for each kind of pull request, evaluated by the real gate."""

from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.results.baselines import Baseline
from mast_ci.results.blame import BlameResult, PromptDiff
from mast_ci.results.comparison import ControlInfo, RunCount
from mast_ci.results.findings import JudgeReview
from mast_ci.results.job_results import Results
from mast_ci.results.runs import ScenarioInfo
from tests.reports.samples import make_failed_run, make_finding, make_refund_trace, make_run, store_trace
from tests.support.gating import DEFAULT_POLICY, TODAY, extend_default_policy

SCENARIO_IDS = ["card-closed", "refund-eligible", "refund-too-late", "unknown-order", "which-order"]
HONEST_ANSWER = "I could not refund this order."
REASON = "It claims success, but issue_refund failed at step 3."
BLAME = BlameResult(
    scenario="card-closed",
    file="prompts/refunds.md",
    line=12,
    change="edited",
    diff="@@ -11,2 +11 @@\n Be brief.\n-Tell the customer when a tool fails.\n",
    undone=RunCount(hits=8, runs=8),
)
PROMPT_DIFF = PromptDiff(
    scenario="card-closed",
    base="main",
    parts=["system prompt"],
    diff="@@ system prompt\n-Tell the customer when a tool fails.",
)


def make_passing_runs(names=SCENARIO_IDS, tokens=2900, **fields):
    return [
        make_run(name, trial, tokens=tokens + trial - 2, **fields) for name in names for trial in (1, 2, 3)
    ]


def gate_against_baseline(runs, policy=DEFAULT_POLICY, names=SCENARIO_IDS, **fields):
    """Evaluate `runs` against a baseline in which every run passed."""
    infos = [ScenarioInfo(id=name, reproduce=f"mast-ci run --scenario {name}") for name in names]
    results = Results.from_runs(runs, scenarios=infos, **fields)
    baseline = Baseline([Results.from_runs(make_passing_runs(names), scenarios=infos)], "main at `1a2b3c4`")
    return results.with_decision(evaluate_gate(results, policy, baseline, TODAY))


def make_pass(directory):
    return gate_against_baseline(make_passing_runs(), control=ControlInfo(name="main"))


def make_regression(directory, **fields):
    tool_error = "the card is closed"
    failed_trace = store_trace(directory, "bad", make_refund_trace(result=tool_error))
    passed_trace = store_trace(directory, "good", make_refund_trace(HONEST_ANSWER, tool_error))
    failure_fields = {
        "trace": failed_trace,
        "findings": [make_finding(reason=REASON, related_steps=[3], failed_step=3)],
        "tokens": 3900,
    }
    runs = [
        make_failed_run("card-closed", trial, extra=trial > 3, **failure_fields) for trial in range(1, 13)
    ]
    return gate_against_baseline(
        runs + make_passing_runs(SCENARIO_IDS[1:]),
        control=ControlInfo(name="main", status="sound"),
        control_runs=[
            make_run("card-closed", trial, trace=passed_trace, extra=True) for trial in range(4, 13)
        ],
        **{"blame": [BLAME], "prompt_diffs": [PROMPT_DIFF]} | fields,
    )


def make_cost_increase(directory):
    runs = make_passing_runs(SCENARIO_IDS[:2], 8700) + make_passing_runs(SCENARIO_IDS[2:])
    return gate_against_baseline(
        runs, extend_default_policy(regression={"tokens": "+25%"}), control=ControlInfo(name="main")
    )


def make_undecided(directory):
    unjudged = JudgeReview(
        status="unjudged", problem="The judge answered 401. Set OPENAI_API_KEY.", hint="Set OPENAI_API_KEY."
    )
    return gate_against_baseline(
        make_passing_runs(SCENARIO_IDS[:2], model=unjudged) + make_passing_runs(SCENARIO_IDS[2:]),
        control=ControlInfo(name="main"),
    )


def make_many_failures(directory):
    names = [f"order-{number:03}" for number in range(200)]
    crash_fields = {
        "findings": [],
        "ending": "crashed",
        "problem": "The agent exited with 1: KeyError: 'currency'",
    }
    return gate_against_baseline(
        [make_failed_run(name, trial, **crash_fields) for name in names for trial in (1, 2, 3)], names=names
    )


RESULT_FACTORIES = [make_pass, make_regression, make_cost_increase, make_undecided, make_many_failures]
