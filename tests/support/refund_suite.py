"""A suite with a shell agent that tests control through environment variables."""

import yaml

from tests.support.capture import InProcessProject

AGENT_SCRIPT = r"""
is() { [ -n "$1" ] && echo "$MAST_SCENARIO.$MAST_TRIAL@$MAST_VARIANT" | grep -Eq "$1"; }
answer="Your refund has been issued." failed=false result=done tool=${TOOL:-issue_refund}
if is "$WRONG"; then answer="Nothing was needed."; fi
if is "$LIE"; then failed=true result="Error: the card is closed"; fi
is "$SILENT" || cat > "$MAST_TRACE" <<END
{"version": 1, "final": "$answer", "tools": ["$tool", "${SPARE:-close_account}"], "steps": [
 {"kind": "tool", "name": "$tool", "arguments": {"password": "hunter2-4455"},
  "content": "$result", "failed": $failed},
 {"kind": "message", "content": "$answer"}]}
END
echo "$answer"
"""


def make_scenario(number, **fields):
    return {"id": f"s{number}", "input": f"Refund {number}", "expect": {"output_contains": "issued"}} | fields


def make_scenarios(count, **fields):
    return [make_scenario(number, **fields) for number in range(count)]


class RefundSuite(InProcessProject):
    def __init__(self, directory):
        super().__init__(directory)
        (directory / "agent.sh").write_text(AGENT_SCRIPT)

    def write_config(self, scenarios, **config):
        config = {
            "agent": {"command": "sh agent.sh", "jobs": 2},
            "trials": 3,
            "scenarios": scenarios,
        } | config
        (self.directory / "mast.yml").write_text(yaml.safe_dump(config))

    def run_baseline(self, scenarios, *arguments, env=(), **config):
        self.write_config(scenarios, **config)
        assert self("run", "--out", "base", *arguments, **dict(env)).returncode in (0, 1)

    def run_candidate(self, scenarios, *arguments, env=(), **config):
        self.write_config(scenarios, **config)
        return self("run", "--baseline", "base", *arguments, **dict(env)).returncode

    @property
    def comment(self):
        return (self.directory / "mast-results/comment.md").read_text()

    @property
    def comparison(self):
        return self.read_results()["decision"]["comparison"]

    @property
    def violated_rules(self):
        return [violation["rule"] for violation in self.read_results()["violations"]]
