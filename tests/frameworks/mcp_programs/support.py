"""Tells an agent where its server is, and logs events for the test."""

import json
import os
from pathlib import Path


def log_event(kind, text):
    with Path(os.environ["MAST_PROJECT_DIR"], kind).open("a") as log:
        print(text, file=log)


def get_server_entry():
    """Return the keys `url`, or `command` and `args`, of the server for the test's $ROUTE."""
    if os.environ["ROUTE"] == "path":
        return json.loads(os.environ["SERVER_ENTRY"])
    if os.environ["ROUTE"] == "config":
        return json.loads(Path(os.environ["MAST_MCP_CONFIG"]).read_text())["mcpServers"]["shop"]
    return {"url": os.environ["MAST_MCP_SHOP_URL"]}
