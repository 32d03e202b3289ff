import random
import subprocess
from threading import Event

import pytest

from mast_ci.agents.process import ProcessLauncher
from mast_ci.agents.process_scope import RUN_ID_VARIABLE, create_run_id
from mast_ci.agents.workspace import FileChange, FileVersion, Workspace
from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError
from mast_ci.pipeline.workspace_diffs import MAX_DIFF_BYTES, format_workspace_diff
from mast_ci.reports.workspace_diff import WorkspaceDiff
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.pull_request import PullRequest

FILES = {"fixtures/shop/price.txt": "40\n", "fixtures/shop/old.txt": "obsolete\n", "AGENTS.md": "41\n"}


def create_project(directory, command, check="true", files=(), agent=(), **config):
    config = {"workspace": "fixtures/shop", "scenarios": [{"id": "a", "expect": {"check": check}}], **config}
    return PullRequest(directory, FILES | dict(files), agent={"command": command, **dict(agent)}, **config)


def read_diffs(project):
    directory = project.directory / "mast-results"
    return [(directory / run["workspace_diff"]).read_text() for run in project.read_results()["runs"]]


def create_workspace(project_directory, destination):
    destination.mkdir()
    workspace = Workspace(project_directory / "fixture", destination)
    variables = {RUN_ID_VARIABLE: create_run_id("test")}
    workspace.copy_fixture(ProcessLauncher(project_directory, variables, 60, Event()))
    workspace.record_initial_state()
    return workspace


def format_new_files(contents, environment=()):
    changes = [FileChange(name, None, FileVersion(0o100644, data)) for name, data in contents.items()]
    return format_workspace_diff(changes, Redactor(dict(environment)))


def test_each_trial_gets_a_fresh_copy_and_the_diff_has_only_the_agents_changes(tmp_path):
    agent = {"files": ["AGENTS.md"], "before": 'test -f mast.yml && echo seed > "$MAST_WORKDIR/seed.txt"'}
    command = 'test "$(pwd)" = "$MAST_WORKDIR" && cat AGENTS.md | tee -a price.txt seed.txt && rm old.txt'
    check = 'test -f "$MAST_PROJECT_DIR/mast.yml" && test $(wc -l < price.txt) = 2 && touch by-check'
    project = create_project(tmp_path, command, check, agent=agent)
    assert project("run").exit_code == 0
    first_diff, second_diff = read_diffs(project)
    assert first_diff == second_diff
    assert [line for line in first_diff.splitlines() if line.startswith("diff")] == [
        f"diff --git a/{name} b/{name}" for name in ("old.txt", "price.txt", "seed.txt")
    ]
    assert " seed\n+41\n" in first_diff and "-obsolete\n" in first_diff
    assert (tmp_path / "fixtures/shop/price.txt").read_text() == "40\n"


def test_scenario_overrides_the_workspace_and_a_list_expands_the_project_directory(tmp_path):
    scenarios = [
        {"id": "suite", "expect": {"output_equals": "40"}},
        {
            "id": "own",
            "workspace": "other",
            "input": "$MAST_PROJECT_DIR",
            "expect": {"output_equals": "7$MAST_PROJECT_DIR"},
        },
    ]
    files = {"other/price.txt": "7\n", "print.sh": 'echo "$(cat price.txt)$1"'}
    command = ["sh", "$MAST_PROJECT_DIR/print.sh", "{input}"]
    project = create_project(tmp_path, command, files=files, scenarios=scenarios, trials=1)
    project("run")
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["passed", "passed"]
    assert read_diffs(project) == ["", ""]


def test_python_agent_is_loaded_from_the_project_and_runs_in_the_workspace(tmp_path):
    files = {"desk.py": "PRICE = open('price.txt').read()\ndef answer(text):\n    return PRICE\n"}
    scenarios = [{"id": "a", "expect": {"output_contains": "40"}}]
    project = create_project(
        tmp_path, None, files=files, agent={"python": "desk.py:answer"}, scenarios=scenarios
    )
    project("run")
    assert [run["outcome"] for run in project.read_results()["runs"]] == ["passed", "passed"]


def test_command_relative_to_the_project_gets_a_hint(tmp_path):
    project = create_project(tmp_path, "./agent.sh", trials=1)
    assert project("run").exit_code == 3
    assert "$MAST_PROJECT_DIR/NAME" in project.read_results()["runs"][0]["problem"]


def test_edit_to_an_agent_file_is_blocked_with_the_diff_and_blamed(tmp_path):
    command, check = "cp AGENTS.md price.txt", "grep -q 41 price.txt"
    project = create_project(tmp_path, command, check, agent={"files": "AGENTS.md"}, control={"blame": True})
    project.write_files({"AGENTS.md": "<b>4000</b>\n", "notes.txt": "unrelated\n"})
    assert project.run_against_main() == 1
    assert (
        "```diff\ndiff --git a/price.txt b/price.txt\n@@ -1 +1 @@\n-40\n+<b>4000</b>\n```" in project.comment
    )
    assert project.read_results()["blame"][0]["file"] == "AGENTS.md"
    page = (tmp_path / "mast-results/report.html").read_text()
    assert '"+\\u003cb>4000\\u003c/b>"' in page and '"+41"' in page


def test_each_side_runs_its_own_fixture_and_the_edit_is_named(tmp_path):
    project = create_project(tmp_path, "cat price.txt", "grep -qx 40 price.txt")
    project.write_files({"fixtures/shop/price.txt": "50\n"})
    assert project.run_against_main() == 1
    assert {run["outcome"] for run in project.read_results()["control_runs"]} == {"passed"}
    assert "fixtures/shop/price.txt" in project.warnings
    assert "the agent changed no file in its workspace" in project.comment


def test_edit_to_a_check_in_the_project_directory_is_named(tmp_path):
    project = create_project(
        tmp_path, "true", 'sh "$MAST_PROJECT_DIR/verify.sh"', {"verify.sh": "test -f old.txt"}
    )
    project.write_files({"verify.sh": "true"})
    project.run_against_main()
    assert "verify.sh" in project.warnings


def test_edit_under_a_path_that_before_copies_is_named_even_if_a_script_mentions_it(tmp_path):
    agent, files = (
        {"before": 'cp -r fixtures/shop "$MAST_WORKDIR"'},
        {"lint.sh": "wc fixtures/shop/price.txt"},
    )
    project = create_project(tmp_path, "true", files=files, agent=agent, workspace=None, trials=1)
    project.write_files({"fixtures/shop/price.txt": "50\n"})
    project.run_against_main()
    assert "fixtures/shop/price.txt" in project.warnings


def test_control_gets_the_ignored_files_of_an_unedited_fixture(tmp_path):
    files = {".gitignore": "vendor/\n", "fixtures/shop/vendor/library": "41\n"}
    project = create_project(
        tmp_path, "true", "cmp AGENTS.md vendor/library", files, agent={"files": "AGENTS.md"}
    )
    project.write_files({"AGENTS.md": "0\n"})
    assert project.run_against_main() == 1
    assert {run["outcome"] for run in project.read_results()["control_runs"]} == {"passed"}


def test_fingerprint_follows_the_content_of_the_fixture(tmp_path):
    project = create_project(tmp_path, "true", files={".gitignore": "*.log\n"})

    def load_fingerprints():
        (loaded,) = load_suite(tmp_path).scenarios
        return {loaded.fingerprint, loaded.setup_fingerprint}

    original = load_fingerprints()
    project.write_files({"fixtures/shop/run.log": "", "fixtures/shop/__pycache__/a.pyc": "", "AGENTS.md": ""})
    (tmp_path / "fixtures/shop").rename(tmp_path / "moved")
    project.update_config(workspace="moved")
    assert load_fingerprints() == original
    project.write_files({"moved/price.txt": "41\n"})
    assert load_fingerprints().isdisjoint(original)
    project.write_files({"skills/refund.md": "Ask first."})
    (tmp_path / "moved/skills").symlink_to("../skills")
    with_symlink = load_fingerprints()
    project.write_files({"skills/refund.md": "Never ask."})
    assert load_fingerprints().isdisjoint(with_symlink)


@pytest.mark.parametrize(
    ("config", "expected_text"),
    [
        ({"workspace": "missing"}, "'missing' is not a directory"),
        ({"workspace": "AGENTS.md"}, "is not a directory"),
        ({"workspace": "."}, "contains mast.yml"),
        ({"agent": {"files": ["../secret"]}}, "is not inside the directory"),
        ({"agent": {"files": ["AGENT.md"]}}, "'AGENT.md' does not exist"),
        ({"agent": {"files": ["AGENTS.md"]}, "workspace": None}, "no scenario has one"),
    ],
)
def test_invalid_setting_is_rejected_with_its_line(tmp_path, config, expected_text):
    create_project(tmp_path, "true", **config)
    with pytest.raises(MastError, match=expected_text) as caught:
        load_suite(tmp_path)
    assert caught.value.line


def test_symlinks_never_lead_back_to_the_project(tmp_path):
    fixture = tmp_path / "project/fixture"
    fixture.mkdir(parents=True)
    originals = [fixture / "inside", fixture.parent / "outside"]
    for file in originals:
        file.write_text("original")
    targets = {
        "absolute": originals[0],
        "relative": "inside",
        "escaping": "../outside",
        "shared": originals[1],
    }
    for name, target in targets.items():
        (fixture / name).symlink_to(target)
    (fixture / ".git").write_text("gitdir: /elsewhere")
    workspace = create_workspace(fixture.parent, tmp_path / "work")
    assert {(workspace.directory / name).read_text() for name in targets} == {"original"}
    for name in targets:
        (workspace.directory / name).write_text("changed")
    assert {file.read_text() for file in originals} == {"original"}
    assert not (workspace.directory / ".git").exists()
    (workspace.directory / "new").symlink_to(originals[1])
    changes = {change.path: change.new.content for change in workspace.collect_changes()}
    assert changes["new"] == bytes(originals[1])


@pytest.mark.parametrize("seed", range(10))
def test_git_applies_the_diff_to_the_fixture(tmp_path, seed):
    rng, fixture = random.Random(seed), tmp_path / "fixture"
    names = ["a.txt", "b.py", "src/c.py", "src/deep/d.md", "é.txt", "e"]

    def write_random_files(directory):
        for name in rng.sample(names, 4):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            lines = rng.choices(["one\n", "two\r\n", "\n", "--- x\n", "a\x0cb\n", "end"], k=rng.randrange(9))
            (directory / name).write_bytes("".join(lines).encode())
            (directory / name).chmod(rng.choice([0o644, 0o755]))

    def read_tree(directory):
        files = filter(lambda path: path.is_file(), directory.rglob("*"))
        return {
            file.relative_to(directory): (file.read_bytes(), file.stat().st_mode & 0o100) for file in files
        }

    write_random_files(fixture)
    workspace = create_workspace(tmp_path, tmp_path / "work")
    write_random_files(workspace.directory)
    (workspace.directory / rng.choice(names)).unlink(missing_ok=True)
    diff = format_workspace_diff(workspace.collect_changes(), Redactor({}))
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff.encode(), cwd=fixture, check=True)
    assert read_tree(fixture) == read_tree(workspace.directory)


def test_diff_redacts_whole_files_and_paths():
    secret, key_line = "s3cr3t-value-0123456789", "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7"
    pem = f"-----BEGIN PRIVATE KEY-----\n{f'{key_line}\n' * 20}-----END PRIVATE KEY-----\n"
    contents = {"key.pem": pem.encode(), f"{secret}.txt": f"{'x ' * 995}{secret}".encode()}
    diff = format_new_files(contents, {"SHOP_TOKEN": secret})
    assert "s3cr3t" not in diff and key_line not in diff and "[REDACTED:SHOP_TOKEN].txt" in diff


def test_diff_is_size_limited_and_a_large_file_does_not_displace_the_next():
    contents = {"a.lock": b"line\n" * 30_000, "b.bin": b"\0\1", "c.py": b"print(1)\n"}
    diff = format_new_files(contents | {f"d{index}": b"more text\n" * 1000 for index in range(40)})
    assert len(diff.encode()) <= MAX_DIFF_BYTES
    assert all(
        text in diff for text in ("more lines of this file", "binary", "+print(1)", "more changed files")
    )
    excerpt = WorkspaceDiff(diff).excerpt
    assert "+print(1)" in excerpt and len(excerpt.splitlines()) < 40


def test_merge_copies_the_diffs_of_shards(tmp_path):
    project = create_project(
        tmp_path, "echo $MAST_SCENARIO > new", scenarios=[{"id": "a"}, {"id": "b"}], trials=1
    )
    for number in (1, 2):
        project("run", "--shard", f"{number}/2", "--out", f"shard-{number}")
    project("merge", "shard-1", "shard-2")
    assert sorted(diff[-3:] for diff in read_diffs(project)) == ["+a\n", "+b\n"]
