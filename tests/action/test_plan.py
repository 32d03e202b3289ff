import pytest

from action.inputs import INPUT_PREFIX, ActionInputs
from action.plan import build_plan
from mast_ci.errors import MastError


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def make_inputs(job_environment=None, **input_values):
    return ActionInputs(
        (job_environment or {}) | {INPUT_PREFIX + name.upper(): text for name, text in input_values.items()}
    )


def make_plan(**input_values):
    return build_plan(make_inputs(**input_values), "/temp")


@pytest.mark.parametrize(
    ("input_values", "name"),
    [
        *(({"path": path}, "") for path in ("", ".", "./", "mast.yml", "./mast.yaml")),
        *(({"path": path}, "agents/a") for path in ("agents/a", "./agents/a/", "agents/a/mast.yml\r\n")),
        ({"path": "agents/smoke.yml"}, "agents/smoke.yml"),
        ({"command": "spec"}, "spec"),
        ({"path": "agents/a", "name": "Billing"}, "Billing"),
        ({"args": "--name=other"}, "other"),
        ({"command": "merge", "path": "shards/*"}, ""),
    ],
)
def test_gate_name_is_derived_from_path(input_values, name):
    assert make_plan(**input_values).name == name


def test_gate_name_is_independent_of_workspace_location(workspace):
    assert [make_plan(path=f"{workspace}{path}").name for path in ("", "/agents/a/mast.yml")] == [
        "",
        "agents/a",
    ]


def test_path_input_accepts_multiple_paths_with_spaces(workspace):
    (workspace / "my traces").mkdir()
    assert make_plan(command="judge", path="my traces\r\n\n a.json 'b c'/*.json ").paths == [
        "my traces",
        "a.json",
        "b c/*.json",
    ]


def test_choices_are_case_insensitive():
    plan = make_plan(command=" Judge ", path="traces", runner="HOST", comment="False", baseline="None")
    assert (plan.command, plan.in_container, plan.posts_comment, plan.fetches_results) == (
        "judge",
        False,
        False,
        False,
    )


@pytest.mark.parametrize("args", ["--shard 2/4", "--trials 5 \\\n  --shard=2/4\n"])
def test_shard_has_separate_artifact_and_cache_and_no_comment(args):
    shard, merge = make_plan(name="big", args=args), make_plan(name="big", command="merge")
    assert (shard.get_artifact_name(is_baseline=False), shard.posts_comment) == (
        "mast-shard-big.2-of-4",
        False,
    )
    assert shard.cache_directory != make_plan(name="big", args="--shard 1/4").cache_directory
    assert (merge.download_pattern, merge.posts_comment, merge.fetches_results) == (
        "mast-shard-big.*",
        True,
        True,
    )


def test_explicit_baseline_is_not_fetched():
    assert (make_plan(baseline="a\nb").baselines, make_plan(baseline="a\nb").fetches_results) == (
        ["a", "b"],
        False,
    )
    assert not make_plan(args="--baseline a").fetches_results
    assert make_plan(args="--baseline a", baseline="b").baselines == []


def test_output_directory_is_normalized_for_upload(workspace):
    assert make_plan(args="--out ../out").output_directory == str(workspace.resolve().parent / "out")
    assert make_plan(args="--out a/./b").output_directory == "a/b"


def test_second_gate_gets_separate_output_directory(workspace):
    assert make_plan().output_directory == "mast-results"
    (workspace / "mast-results").mkdir()
    assert (make_plan().output_directory, make_plan(args="--out mast-results").output_directory) == (
        "mast-results-2",
        "mast-results",
    )


@pytest.mark.parametrize(
    ("input_values", "message"),
    [
        ({"command": "rnu"}, "Did you mean 'run'"),
        ({"runner": "docker"}, "container, host"),
        ({"command": "judge"}, "needs the input `path`"),
        ({"args": "--tag 'open"}, "Check its quotes"),
        ({"args": "--shard ../1"}, "I/N"),
        ({"runner": "host", "image": "node:22"}, "uses no `image`"),
        ({"command": "merge", "model": "some-model"}, "takes no `model`"),
        ({"command": "spec", "baseline": "old"}, "takes no `baseline`"),
    ],
)
def test_invalid_inputs_are_rejected(input_values, message):
    with pytest.raises(MastError, match=message):
        make_plan(**input_values)


def test_env_input_accepts_assignments_and_names():
    text = '# keys\r\nA=x=y\r\n\r\n B = "two words" \r\nC: http://localhost:80\r\nD, E UNSET\r\nEMPTY=\r\n'
    assert make_inputs({"D": "1", "E": "two\nlines", "OTHER": "3"}, env=text).get_variables() == {
        "A": "x=y",
        "B": "two words",
        "C": "http://localhost:80",
        "D": "1",
        "E": "two\nlines",
        "EMPTY": "",
    }


@pytest.mark.parametrize("line", ["GITHUB_TOKEN", "MAST_JUDGE_API_KEY=abc", "GITHUB_ENV"])
def test_env_input_rejects_withheld_variables(line):
    with pytest.raises(MastError, match="withheld from the agent"):
        make_inputs(env=line).get_variables()


def test_env_error_omits_line_content():
    with pytest.raises(MastError, match="Line 2") as raised:
        make_inputs(env="KEY=-----BEGIN\nsecret+piece/1").get_variables()
    assert "piece" not in str(raised.value)
