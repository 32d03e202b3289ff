"""Artifact names, and the conditions under which results can become a baseline.

The Action imports this module before installing dependencies, so it uses only the standard library.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from mast_ci.files import compute_fingerprint

BASELINE_EVENTS = ("push", "schedule")
"""Under other events, a run attributed to the default branch may have tested different code."""
_CONTROL_CHECK_IDS = {"regression.control", "regression.target_branch"}
"""Checks that can be undecided although every run was graded. A new baseline resolves them."""


def build_gate_key(name: str | None) -> str:
    """Convert the gate `name` into a unique key that is valid in artifact, cache and directory names."""
    if not name:
        return "default"
    slug = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    return slug if slug == name != "default" else f"{slug}-{compute_fingerprint(name)[:8]}"


def build_artifact_name(
    kind: Literal["baseline", "results", "shard", "insights", "coverage"], name: str | None
) -> str:
    return f"mast-{kind}-{build_gate_key(name)}"


def get_baseline_rejection_reason(results: Mapping[str, Any]) -> str | None:
    """Return why the parsed `results` cannot be a baseline, or None if they can.

    A `fail` verdict is accepted, because a baseline records known failures.
    """
    checks = (results.get("decision") or {}).get("checks", ())
    undecided_ids = {check.get("rule") for check in checks if check.get("status") == "undecided"}
    if results.get("verdict") not in ("pass", "fail") and not (
        undecided_ids and undecided_ids <= _CONTROL_CHECK_IDS
    ):
        return "the verdict is undecided"
    if results.get("partial") or results.get("shard") or results.get("incomplete"):
        return "the results cover only part of the suite"
    if not results.get("runs"):
        return "the results contain no runs"
    if any(run.get("recorded") for run in results["runs"]):
        return "the runs were replayed"
    if any(run.get("reused_calls") for run in results["runs"]):
        return "the runs reused the responses of an earlier baseline"
    return None
