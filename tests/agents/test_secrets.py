import json

from tests.support.project import Project

WITHHELD = {
    "GITHUB_TOKEN": "ghs_tokenOfTheWorkflow0123456789",
    "MAST_JUDGE_API_KEY": "key-of-the-judge-0123456789",
    "COPY_OF_TOKEN": "https://x:ghs_tokenOfTheWorkflow0123456789@example.com",
    "GITHUB_ENV": "env",
    "GITHUB_OUTPUT": "output",
    "GITHUB_PATH": "path",
    "GITHUB_STEP_SUMMARY": "summary",
}


def test_commands_do_not_inherit_ci_tokens_judge_key_or_command_files(tmp_path):
    scenarios = [{"id": "one", "expect": {"check": "env >> notes"}}]
    project = Project(tmp_path, "", scenarios, {"command": "env >> notes", "before": "env >> notes"})
    project.run_trials(**WITHHELD, OPENAI_API_KEY="the-agents-own-key")
    names = [line.partition("=")[0] for line in project.notes]
    assert names.count("OPENAI_API_KEY") == 3
    assert not set(names) & set(WITHHELD)


def test_workflow_commands_in_agent_output_are_escaped(tmp_path):
    script = "print('::error::a\\n::add-mask::b'); sys.exit('::set-output name=x::y ##[error]z')"
    finished = Project(tmp_path, script, [{"id": "::warning::id"}])("run")
    log = finished.stdout + finished.stderr
    assert "set-output" in log and "##[" not in log
    assert not [line for line in log.splitlines() if line.strip().startswith("::")]


def test_a_secret_in_the_configuration_is_redacted_too(tmp_path):
    agent = {"env": {"SHOP_PASSWORD": "correct-horse-battery-9"}}
    project = Project(tmp_path, "sys.exit('login failed with ' + os.environ['SHOP_PASSWORD'])", agent=agent)
    runs = project.run_trials()
    assert "login failed" in runs[0]["problem"] and "correct-horse" not in json.dumps(runs)
