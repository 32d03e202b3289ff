"""The hunk search on simulated agents, and the splitting of a diff into hunks."""

import os
import random
from statistics import median

import pytest

from benchmarks.blame_search import REGRESSIONS, measure_search
from mast_ci.control.hunks import HunkReverter, format_hunk, load_changed_files
from mast_ci.git import GitRepository
from mast_ci.stats.hunk_search import HunkSearch, PassFailCounts
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.pull_request import PullRequest


def test_search_meets_accuracy_and_run_targets_for_single_cause():
    result = measure_search(REGRESSIONS[0], 100)
    assert result.correct_rate >= 0.9 and result.incorrect_rate <= 0.02 and median(result.run_counts) <= 60


@pytest.mark.parametrize(("checkout_count", "max_rounds"), [(1, 14), (14, 5)])
def test_concurrent_search_needs_few_rounds_and_stays_accurate(checkout_count, max_rounds):
    result = measure_search(REGRESSIONS[0], 100, 16, checkout_count)
    assert result.correct_rate >= 0.9 and result.incorrect_rate <= 0.02
    assert median(result.round_counts) <= max_rounds and median(result.run_counts) <= 70


@pytest.mark.parametrize("regression", REGRESSIONS[3:], ids=lambda regression: regression.name)
def test_search_does_not_blame_unrelated_hunks(regression):
    result = measure_search(regression, 50)
    assert result.incorrect_rate <= 0.02 and result.coverage_rate >= 0.9


@pytest.mark.parametrize("trial_result", [True, False, None])
@pytest.mark.parametrize("budget", [0, 1, 7, 400])
def test_search_confirms_nothing_and_respects_budget_when_no_hunk_matters(trial_result, budget):
    sizes = []

    def run_trials(plan):
        sizes.extend(plan.values())
        return {reverted: [trial_result] * size for reverted, size in plan.items()}

    result = HunkSearch("aabbc", run_trials, PassFailCounts(6, 0), PassFailCounts(0, 6), budget).find_cause()
    assert (result.confirmed_hunks, len(result.suspect_indices)) == ([], 5) and sum(
        sizes
    ) == result.run_count <= min(budget, 10)


def load_diff(pull_request):
    repository = GitRepository(pull_request.root, os.environ)
    return load_changed_files(
        repository, "main", [*repository.list_changed_paths("main"), *repository.list_uncommitted_paths()]
    )


def test_reverting_all_hunks_restores_base_and_none_restores_candidate(tmp_path):
    rng = random.Random(1)

    def generate_text():
        pieces = ["a\n", "b\r\n", "\n", "c\rd\n", "@@ -1 +1 @@\n", "é\x0c\n", "no end"]
        return "".join(rng.choices(pieces, k=rng.randrange(12)))

    before, after = ({f"{number}.txt": generate_text() for number in range(25)} for _ in "ab")
    pull_request = PullRequest(tmp_path / "repo", before)
    pull_request.write_files(after)
    files, directory = load_diff(pull_request), tmp_path.resolve() / "mix"
    directory.mkdir()
    (directory / ".git").touch()
    hunks, reverter = [hunk for file in files for hunk in file.hunks], HunkReverter(directory, files)
    assert len(hunks) > len(files) > 20
    for reverted, expected in ((hunks, before), ((), after)):
        assert reverter.revert_hunks(reverted)
        assert all((directory / file.path).read_bytes().decode() == expected[file.path] for file in files)


def test_deleted_line_reports_its_line_number(tmp_path):
    pull_request = PullRequest(tmp_path / "repo", {"prompt.md": "a\nb\nc\n"})
    pull_request.write_files({"prompt.md": "a\nc\n"})
    (hunk,) = load_diff(pull_request)[0].hunks
    assert (hunk.line_number, format_hunk(hunk, str)) == (2, "@@ -2 +1,0 @@\n-b")


def test_private_key_lines_and_environment_values_are_redacted(tmp_path):
    body = ["MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7" + letter * 12 for letter in "abc"]
    key = "\n".join(["-----BEGIN PRIVATE KEY-----", *body, "-----END PRIVATE KEY-----\n"])
    pull_request = PullRequest(tmp_path / "repo", {"id.txt": key, ".env": "SHOP=plum\n"})
    pull_request.write_files({"id.txt": key.replace("b" * 12, "z" * 12), ".env": "SHOP=pear\n"})
    diffs = [
        format_hunk(hunk, Redactor({}).redact_text) for file in load_diff(pull_request) for hunk in file.hunks
    ]
    assert diffs == [
        "@@ -1 +1 @@\n-SHOP=[REDACTED]\n+SHOP=[REDACTED]",
        "@@ -3 +3 @@\n-[REDACTED]\n+[REDACTED]",
    ]
