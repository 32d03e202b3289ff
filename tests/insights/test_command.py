import csv
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

import pytest

from mast_ci.config.policy_file import load_policy
from mast_ci.results.job_results import Results, Shard
from mast_ci.results.store import write_results
from tests.support.command import ROOT, mast_ci
from tests.support.histories import (
    FATAL_MODE,
    START_TIME,
    generate_known_effects,
    make_commit_hash,
    make_commit_results,
    make_run,
)


def build_suite_runs(failing_count=1, **fields):
    return [make_run(n, 1, n < failing_count, [FATAL_MODE] * (n < failing_count), **fields) for n in range(4)]


def store_results(**results_by_path):
    for name, results in results_by_path.items():
        write_results(results, Path(name.replace("_", "/")))


def read_csv_report(name):
    with Path("mast-insights", name).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def test_results_directory_produces_all_reports(run_insights):
    store_results(
        **{f"history_{9 - n}": item for n, item in enumerate(generate_known_effects(Random(2), commits=10))}
    )
    Path("mast.yml").write_text("owners:\n  fc3: Evaluation team\n")
    result = run_insights("history")
    for text in (
        result.output,
        *(Path(f"mast-insights/insights.{suffix}").read_text() for suffix in ("md", "html")),
    ):
        assert all(
            item in text for item in ("FM-3.1, FM-3.3]", make_commit_hash(7)[:7], "Evaluation team", "benign")
        )
    assert (result.data["version"], result.data["systems"]) == (1, ["history"])
    assert [row["mode"] for row in read_csv_report("insights.csv") if row["verdict"] == "fatal"] == [
        FATAL_MODE
    ]
    assert [row["commit"] for row in read_csv_report("trends.csv") if row["step"] == "true"] == [
        make_commit_hash(7)
    ]
    Path("policy.yml").write_text(f"version: 1\n{result.data['policy_line']}\n")
    assert load_policy("policy.yml", Path()).fatal == load_policy("default", Path()).fatal


def test_results_without_assessed_modes_give_rates_but_no_verdict(run_insights):
    for index in range(8):
        affected_count = 12 if index >= 4 else 0
        runs = [
            {"scenario": f"s{n}", "trial": 1, "outcome": "failed" if 2 < n < affected_count + 2 else "passed"}
            | ({"findings": [{"mode": FATAL_MODE}]} if n < affected_count else {})
            for n in range(20)
        ]
        stored = {
            "version": 1,
            "commit": make_commit_hash(index),
            "created": str(START_TIME + timedelta(index)),
        }
        Path(f"{index}.json").write_text(json.dumps(stored | {"runs": runs}))
    result = run_insights(*sorted(Path().glob("*.json")))
    assert result.data["backlog"][0]["prevalence"]["value"] == pytest.approx(0.3)
    assert [row["verdict"] for row in result.data["fatality"]] == ["too little data"]
    assert result.data["signatures"][0]["unexplained"] == 8
    assert f"rose from 0% to 60% at commit `{make_commit_hash(4)[:7]}`" in " ".join(result.output.split())
    assert "list no `assessed` modes" in result.output


def test_variants_from_run_are_compared(tmp_path):
    shutil.copytree(ROOT / "examples/refund-desk", tmp_path, dirs_exist_ok=True)
    variants = "variants:\n  - name: careful\n  - {name: hasty, env: {REFUND_DESK_BUG: '1'}}\n"
    (tmp_path / "mast.yml").write_text(variants + (tmp_path / "mast.yml").read_text())
    assert mast_ci("run", "--trials", 1, cwd=tmp_path).returncode == 1
    assert mast_ci("insights", "mast-results", cwd=tmp_path).returncode == 0
    data = json.loads((tmp_path / "mast-insights/insights.json").read_bytes())
    careful, hasty = data["comparison"]["systems"]
    assert (careful["system"], careful["pass_rate"]["value"]) == ("careful", 1)
    assert hasty["difference"]["value"] < 0 < hasty["seconds"]["value"]
    assert (tmp_path / data["backlog"][0]["examples"][0]["trace"]).is_file()


def test_first_configured_variant_is_reference(run_insights):
    store_results(
        results=Results(
            version=1, runs=[*build_suite_runs(variant="candidate"), *build_suite_runs(variant="current")]
        )
    )
    Path("mast.yml").write_text("variants: [{name: current}, {name: gone}, {name: candidate}]\n")
    assert [row["system"] for row in run_insights("results").data["comparison"]["systems"]] == [
        "current",
        "candidate",
    ]


def test_tau_bench_systems_are_compared(run_insights, shared):
    corpus = shared / "corpus"
    for name in ("gpt4o", "claude37"):
        traces = corpus / f"tau-airline-{name}"
        mast_ci("judge", traces, "--outcomes", corpus / "labels.jsonl", "--out", name, cwd=Path())
    data = run_insights("gpt4o", "claude37").data
    assert (data["runs"], data["comparison"]["scenarios"], data["trends"]) == (184, 16, [])
    assert [item["pass_rate"]["hits"] for item in data["comparison"]["systems"]] == [26, 20]


@pytest.mark.parametrize(
    ("results_by_path", "systems", "trends"),
    [
        (
            {
                "x_new": make_commit_results(0, build_suite_runs(1)),
                "x_old": make_commit_results(0, build_suite_runs(2)),
            },
            ["new", "old"],
            0,
        ),
        (
            {
                "x_a_out": Results.from_runs(build_suite_runs(1)),
                "x_b_out": Results.from_runs(build_suite_runs(2)),
            },
            ["a", "b"],
            0,
        ),
        (
            {
                "x_a": make_commit_results(0, build_suite_runs()),
                "x_b": make_commit_results(1, build_suite_runs()),
            },
            ["x"],
            1,
        ),
        (
            {
                f"x_{n}": Results.from_runs(build_suite_runs(), created=START_TIME + timedelta(n))
                for n in range(3)
            },
            ["x"],
            1,
        ),
        (
            {f"x_{n}": make_commit_results(n, build_suite_runs(), name="billing") for n in range(2)},
            ["billing"],
            1,
        ),
        (
            {f"x_{n}": make_commit_results(n, build_suite_runs(), system=f"s{n}") for n in range(2)},
            ["s0", "s1"],
            0,
        ),
        (
            {f"x_{s}_{n}": make_commit_results(n, build_suite_runs(int(s))) for s in "12" for n in (7, 8)},
            ["1", "2"],
            2,
        ),
        (
            {f"x_{n}_m{s}": make_commit_results(n, build_suite_runs(int(s))) for s in "12" for n in (7, 8)},
            ["m1", "m2"],
            2,
        ),
        (
            {
                "x_a": make_commit_results(0, build_suite_runs()[:2]),
                "x_b": make_commit_results(0, build_suite_runs()[2:]),
            },
            ["x"],
            0,
        ),
    ],
)
def test_system_names_are_inferred_from_paths_and_commits(run_insights, results_by_path, systems, trends):
    store_results(**results_by_path)
    data = run_insights("x").data
    assert (data["systems"], len(data["trends"]), "comparison" in data) == (systems, trends, len(systems) > 1)


def test_compare_flag_treats_commits_as_systems(run_insights):
    store_results(
        before=make_commit_results(0, build_suite_runs(3)), after=make_commit_results(1, build_suite_runs(1))
    )
    systems = run_insights("before", "after", "--compare").data["comparison"]["systems"]
    assert [(item["system"], item["pass_rate"]["value"]) for item in systems] == [
        ("before", 0.25),
        ("after", 0.75),
    ]


def test_duplicate_results_and_shards_count_once(run_insights):
    shards = [
        make_commit_results(0, build_suite_runs()[n::2], shard=Shard(index=n + 1, count=2, suite="s"))
        for n in range(2)
    ]
    store_results(
        x_a=make_commit_results(0, build_suite_runs()),
        x_regated=make_commit_results(0, build_suite_runs(), verdict="fail"),
        x_1=shards[0],
        x_2=shards[1],
    )
    result = run_insights("x", "x/a", "x/a/results.json")
    assert (result.data["runs"], result.data["sources"], result.output.count("count once")) == (4, 1, 2)


def test_rejudged_and_labelled_traces_count_once(run_insights):
    runs = [make_run("a", 1, True, source="rule").model_copy(update={"source": "a.json"})]
    store_results(
        **{f"x_{n}": Results.from_runs(runs, commit="c", created=START_TIME + timedelta(n)) for n in range(2)}
    )
    Path("labels.csv").write_text("trace,passed\na.json,no\nb.json,no\n")
    assert run_insights("x", "labels.csv", "labels.csv").data["runs"] == 2


def test_fetched_results_are_sorted_by_path(run_insights):
    store_results(
        x_1=make_commit_results(5, build_suite_runs()), x_2=make_commit_results(3, build_suite_runs())
    )
    for index in "12":
        Path("x", index, "origin.json").write_text("{}")
    assert [point["commit"] for point in run_insights("x").data["trends"][0]["points"]] == [
        make_commit_hash(5),
        make_commit_hash(3),
    ]


def test_spec_results_extra_trials_and_errors_are_excluded_with_note(run_insights):
    error_run = make_run("e", 1, True).model_copy(update={"outcome": "error"})
    store_results(x_a=Results.from_runs([*build_suite_runs(), *build_suite_runs(extra=True), error_run]))
    Path("x/spec").mkdir()
    Path("x/spec/results.json").write_text('{"version": 1, "verdict": "pass", "agents": [], "findings": []}')
    result = run_insights("x")
    assert result.data["runs"] == 4
    assert all(text in result.output for text in ("`spec`", "4 as extra trials", "1 as errors"))


def test_since_and_until_filter_postmortems(run_insights):
    def get_past_date(days):
        return (datetime.now(UTC) - timedelta(days)).date()

    lines = [
        f"{get_past_date(3)},fm-3.3; x-billing",
        f"{get_past_date(20)},Incorrect verification",
        f"{get_past_date(45)},2.2",
        ",1.3",
    ]
    Path("incidents.csv").write_bytes("\r\n".join(["\ufeffDate,Modes", *lines]).encode())
    result = run_insights("incidents.csv", "--since", "30D")
    assert result.data["signatures"][0]["modes"] == {FATAL_MODE: 2, "X-BILLING": 1}
    assert all(text in result.output for text in ("lack of a date: 1 run", "incidents.csv:2"))
    assert run_insights("incidents.csv", "--until", get_past_date(45)).data["signatures"][0]["modes"] == {
        "FM-2.2": 1
    }


def test_only_passed_runs_produce_report(run_insights):
    store_results(a=Results.from_runs(build_suite_runs(0)))
    assert "No failure mode was seen" in run_insights("a").output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing: cannot be read"),
        (["empty"], "contains no results.json"),
        (["none"], "no runs to analyze"),
        (["good", "bad.json"], "bad.json:1: is not JSON"),
        (["newer.json"], "Upgrade mast-ci"),
        (["weight.json"], "'weight' is out of range"),
        (["labels.csv"], "labels.csv:2: modes: 'FM-9.9' is not a failure mode"),
        (["good", "--since", "2030-01-01"], "from 2026-03-01 to 2026-03-01"),
        (["good", "--since", "03/04/2026"], "could be 2026-03-04 or 2026-04-03"),
        (["good", "--since", "1d", "--until", "9d"], "is after --until"),
        (["good", "--config", "owners.yml"], "'FC4' is not a category"),
        (["good", "--out", "bad.json"], "cannot be written"),
        (["trends.csv", "--out", "."], "would overwrite"),
    ],
)
def test_invalid_input_reports_error(run_insights, arguments, message):
    store_results(good=make_commit_results(0, build_suite_runs()), none=Results.from_runs([]))
    Path("empty").mkdir()
    files = {
        "bad.json": "{",
        "newer.json": '{"version": 2, "runs": []}',
        "weight.json": '{"version": 1, "runs": [], "scenarios": [{"id": "a", "weight": NaN}]}',
        "labels.csv": "date,modes\n2026-01-01,FM-9.9\n",
        "owners.yml": "owners: {FC4: nobody}\n",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    assert message in run_insights(*arguments, exit_code=2).output


def test_names_are_escaped_in_csv_markdown_and_log(run_insights):
    names = ["=HYPERLINK(1)", "::error::\x1b[31m<img src=x> @all | `x` \ud800"]
    runs = [make_run(name, 1, True, [FATAL_MODE], variant=variant) for name in names[:1] for variant in names]
    store_results(x_a=make_commit_results(0, runs), x_b=make_commit_results(1, runs))
    Path("mast.yml").write_text("owners: {FC3: '@team'}\n")
    output = run_insights("x").output
    assert "\x1b" not in output and not any(line.strip().startswith("::") for line in output.splitlines())
    cells = [read_csv_report("comparison.csv")[0]["system"], read_csv_report("trends.csv")[0]["system"]]
    assert cells == ["'=HYPERLINK(1)"] * 2
    assert (
        read_csv_report("insights.csv")[0]["owner"],
        read_csv_report("insights.csv")[0]["examples"][:2],
    ) == ("'@team", "'=")
    markdown = Path("mast-insights/insights.md").read_text()
    assert [text for text in ("<img", "@all", "@team") if text in markdown] == []
