"""Each side of a pull request runs its own MCP server."""

import json

from tests.support.command import ROOT
from tests.support.pull_request import PullRequest

EXAMPLE = ROOT / "examples" / "mcp-refunds"
FILES = {name: (EXAMPLE / name).read_text() for name in ("agent.py", "shop_server.py", "check_refunds.py")}
SERVER = {"command": "python3", "args": ["-S", "shop_server.py", "${MAST_WORKDIR}/refunds.csv"]}


def test_a_broken_server_is_blocked_because_the_control_starts_its_own(tmp_path):
    files = FILES | {
        "old.json": json.dumps({"mcpServers": {"shop": SERVER}}),
        "store/refunds.csv": "order_id,idempotency_key\n",
    }
    check = "python3 -S $MAST_PROJECT_DIR/check_refunds.py"
    pull_request = PullRequest(
        tmp_path,
        files,
        agent={"command": "python3 -S $MAST_PROJECT_DIR/agent.py"},
        mcp="old.json",
        workspace="store",
        scenarios=[{"id": "refund", "input": "Refund order A-1001", "expect": {"check": check}}],
    )
    (tmp_path / "old.json").rename(tmp_path / "new.json")
    pull_request.update_config(mcp="new.json")
    pull_request.write_files({"shop_server.py": FILES["shop_server.py"].replace("ledger + row", "ledger")})
    assert pull_request.run_against_main() == 1
    assert pull_request.read_results()["control"]["status"] == "sound"
    assert "A-1001 was refunded 0 times" in pull_request.comment


def test_a_local_server_that_the_gate_did_not_start_is_not_isolated(tmp_path):
    pull_request = PullRequest(tmp_path, mcp={"shop": {"url": "${SHOP_URL}/mcp"}})
    pull_request.write_files({"rates.sh": "a=0"})
    pull_request.run_against_main(SHOP_URL="http://localhost:8931")
    assert "the MCP server `shop` is local" in json.dumps(pull_request.read_results()["control"])
