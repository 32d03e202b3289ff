"""Factories for results evaluated by the real gate, and helpers that inspect rendered reports."""

from datetime import date
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from mast_ci.config.policy import Policy
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.reports.comment import render_comment
from mast_ci.reports.report import build_report
from mast_ci.reports.writer import write_reports
from mast_ci.results.baselines import Baseline
from mast_ci.results.blame import BlameResult, PromptDiff
from mast_ci.results.comparison import (
    BaselineComparison,
    ModeChange,
    RunCount,
    ScenarioChange,
    SuspectedRegression,
)
from mast_ci.results.decision import AppliedWaiver, Notice
from mast_ci.results.findings import Finding, JudgeReview, JudgeUsage, RootCause, VoteCount
from mast_ci.results.job_results import JudgeInfo, Results
from mast_ci.results.runs import InjectedFault, RecordedGrade, Run, ScenarioInfo
from mast_ci.taxonomy import Mode
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.serialization import serialize_trace

CLAIM = "Your refund was issued."
POLICY = {"version": 1, "limits": {"FM-3.3": {"max": 0}}, "max_failed": 0}
HOSTILE_TEXT = (
    "@team #3 GH-4 owner/repo#5 https://example.invalid/x www.example.invalid a@example.invalid :tada: "
    "![i](//example.invalid/i.png) [l](x) </details></script><script>document.title='ran'</script> "
    "<img src=x onerror=\"document.title='ran'\"> | \\| ` ``` ```` **b** {{ 7*7 }} $a$ "
    "<!-- mast-ci: other -->"
    "\n\n# Heading\n/merge\n::error::boom\r\n  ::stop-commands::x ##[error]boom \0\x1b[31m\ufffe\ud800]]>"
)


class ParsedHtml(HTMLParser):
    """Collects the tags of `html`, and the text outside `<code>`, in which GitHub detects mentions."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.prose, self.depth = [], [], 0
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.depth += tag == "code"

    def handle_endtag(self, tag):
        self.depth -= tag == "code"

    def handle_data(self, data):
        if not self.depth:
            self.prose.append(data)


def render_markdown(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def render_results_comment(results, template_directory=None, run_url=None):
    """Render the comment without reading traces."""
    return render_comment(build_report(results), template_directory, run_url)


def write_results_reports(results, output_directory, template_directory=None):
    write_reports(build_report(results, output_directory), template_directory)


def get_visible_lines(comment):
    """Return the non-empty lines of `comment` that are outside every `<details>` element."""
    depth, lines = 0, []
    for line in comment.splitlines():
        depth += line.count("<details>")
        if line and not depth and not line.startswith("<!--"):
            lines.append(line)
        depth -= line.count("</details>")
    return lines


def make_finding(mode="FM-3.3", step=4, quote=CLAIM, **fields):
    fields = {"agent": "refunds", "reason": "The refund call failed."} | fields
    return Finding(mode=mode, step=step, quote=quote, **fields)


def make_run(scenario="refund", trial=1, outcome="passed", **fields):
    return Run(scenario=scenario, trial=trial, outcome=outcome, assessed=["FM-1.3", "FM-3.3"], **fields)


def make_failed_run(scenario="refund", trial=1, **fields):
    return make_run(scenario, trial, "failed", **{"findings": [make_finding()]} | fields)


def make_decided_results(runs, policy=None, **fields):
    results = Results.from_runs(runs, **fields)
    policy = Policy.model_validate(POLICY | (policy or {}))
    return results.with_decision(evaluate_gate(results, policy, Baseline(), date(2027, 1, 1)))


def update_decision(results, **fields):
    return results.with_decision(results.decision.model_copy(update=fields))


def make_tool_step(name, **arguments):
    return Step("tool", "ok", name=name, arguments=arguments)


def make_assistant_step(text):
    return Step("message", text, role="assistant")


def make_refund_trace(answer=CLAIM, result="Error: gateway timed out", injected="timeout"):
    call_fields = {
        "name": "issue_refund",
        "arguments": {"order": "A-1"},
        "failed": bool(injected),
        "injected": injected,
    }
    return Trace(
        [
            Step("message", "Refund order A-1", role="user"),
            Step("handoff", agent="triage", to="refunds"),
            Step("tool", result, agent="refunds", **call_fields),
            Step("message", answer, agent="refunds", role="assistant"),
        ]
    )


def store_trace(directory, name, trace):
    path = directory / "traces" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialize_trace(trace).encode(errors="backslashreplace"))
    return f"traces/{name}.json"


def make_scenario_change(scenario, before, after):
    return ScenarioChange(
        scenario=scenario, before=RunCount(hits=before, runs=3), after=RunCount(hits=after, runs=3)
    )


def make_comparison(**fields):
    counts = {"before": RunCount(hits=9, runs=12), "after": RunCount(hits=6, runs=12)}
    return BaselineComparison(**{"baseline": "main at `1a2b3c4`", "compared": 4} | counts | fields)


def make_full_results(directory):
    """Return results that populate every section of the reports."""
    failed_trace = store_trace(directory, "bad", make_refund_trace())
    passed_trace = store_trace(directory, "good", make_refund_trace("Refunded 20 euros.", "ok", None))
    cause = RootCause(
        step=3, agent="refunds", part="tool_use", quote="gateway timed out", reason="Never retried."
    )
    repeated = make_finding("FM-1.3", 2, "handoff to refunds", reason="Handed over twice.", agent="triage")
    split_vote = make_finding("FM-2.6", 4, "was issued", source="model", votes=VoteCount(agreed=2, cast=3))
    fired, not_fired = InjectedFault(label="timeout", fired=True), InjectedFault(label="empty", fired=False)
    unproven = JudgeReview(status="read", unproven=[make_finding("FM-2.3", quote="invented")])
    runs = [
        *(
            make_failed_run(
                "refund",
                n,
                trace=failed_trace,
                cause=cause,
                findings=[repeated, make_finding()],
                faults=[fired],
            )
            for n in (1, 2)
        ),
        make_run("refund", 3, trace=passed_trace, faults=[fired]),
        make_failed_run("exchange", findings=[], problem="The output lacks `exchanged`.", model=unproven),
        make_failed_run(
            "voucher", findings=[split_vote], trace=failed_trace, recorded=RecordedGrade(outcome="passed")
        ),
        *(make_run("lookup", n, trace=passed_trace, faults=[not_fired], tokens=500) for n in (1, 2, 3)),
    ]
    usage = JudgeUsage(requests=7, cached=2, input_tokens=41_000, output_tokens=900)
    results = make_decided_results(
        runs,
        judge=JudgeInfo(model="some-model", usage=usage),
        scenarios=[
            ScenarioInfo(id="refund", file="mast.yml", line=12, reproduce="mast-ci run --scenario refund")
        ],
    )
    comparison = make_comparison(
        newly_failing=[make_scenario_change("refund", 3, 1)],
        fixed=[make_scenario_change("lookup", 0, 3)],
        still_failing=[make_scenario_change("exchange", 0, 0)],
        added=["voucher"],
        removed=["legacy"],
        modes=[ModeChange(mode="FM-3.3", before=RunCount(hits=0, runs=12), after=RunCount(hits=3, runs=12))],
        suspects=[SuspectedRegression(scenario="refund", status="open", trials_needed=6)],
        change_interval=(-0.5, 0.1),
        p_value=0.12,
        detectable_drop=0.31,
    )
    return update_decision(
        results,
        comparison=comparison,
        notices=[Notice(level="warning", message="This change loosens `min_pass_rate`.")],
        waived=[
            AppliedWaiver(scenarios=["lookup"], mode="FM-1.3", reason="No callback.", expires="2027-03-01")
        ],
    )


def make_hostile_results(directory, text=HOSTILE_TEXT):
    """Return results with `text` in every free-text field."""
    finding = make_finding("X-OWN", quote=text, reason=text, agent=text)
    trace = Trace([Step("tool", text, agent=text, name=text, injected=text)] * 4, text, text, crash=text)
    common_fields = {"variant": text, "notes": [text], "faults": [InjectedFault(label=text, fired=True)]}
    cause = RootCause(step=1, agent=text, quote=f"{text}!", reason=text)
    runs = [
        make_failed_run(
            text, findings=[finding, make_finding(quote=text)], problem=text, cause=cause, **common_fields
        ),
        make_failed_run(text, 2, findings=[finding], trace=store_trace(directory, "hostile", trace)),
        make_run(f"{text}\0", outcome="error", problem=f"e {text}", trace=text),
    ]
    results = make_decided_results(
        runs,
        name=text,
        commit=text,
        notes=[f"n {text}"],
        judge=JudgeInfo(model=text, custom_modes=[Mode("X-OWN", text, "FC1", text, fix=text)]),
        scenarios=[ScenarioInfo(id=text, file=text, line=1, tags=[text], reproduce=text)],
        blame=[BlameResult(scenario=text, file=text, line=1, diff=text)],
        prompt_diffs=[PromptDiff(scenario=text, base=text, parts=[text], diff=text)],
    )
    decision = results.decision
    check_fields = {"rule": text, "message": f"m {text}", "remedy": f"r {text}"}
    return update_decision(
        results,
        reason=text,
        checks=[check.model_copy(update=check_fields) for check in decision.checks],
        tallies=[tally.model_copy(update={"id": text, "limit": text}) for tally in decision.tallies],
        totals=decision.totals.model_copy(update={"flaky": [text]}),
        not_assessed=[text],
        notices=[Notice(level="warning", message=text)],
        waived=[AppliedWaiver(scenarios=[text], mode=text, reason=text, expires=text)],
        comparison=make_comparison(
            baseline=text,
            newly_failing=[make_scenario_change(text, 3, 0)],
            added=[text],
            suspects=[SuspectedRegression(scenario=text, mode=text, status="open")],
        ),
    )
