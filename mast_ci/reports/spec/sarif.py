"""Renders `spec.sarif` in SARIF 2.1.0, for code scanning."""

import json
from collections import Counter
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from mast_ci import __version__
from mast_ci.files import compute_fingerprint
from mast_ci.results.spec import SpecFinding, SpecResults
from mast_ci.spec.rules.base import SpecRule
from mast_ci.spec.rules.registry import RULES
from mast_ci.taxonomy import MODES

type Json = dict[str, Any]


def render_sarif(review: SpecResults) -> str:
    occurrence_counts: Counter[str] = Counter()
    results = []
    # Omit waived findings: GitHub ignores `suppressions` and would open an alert for each.
    for finding in review.findings:
        # Exclude the line number, so that the fingerprint is stable when earlier lines change. GitHub ignores
        # it: it reads only `primaryLocationLineHash`, which its upload-sarif action computes from the source.
        finding_hash = compute_fingerprint([finding.rule, finding.file, finding.quote])
        occurrence_counts[finding_hash] += 1
        fingerprint = f"{finding_hash}:{occurrence_counts[finding_hash]}"
        results.append(_build_result(finding) | {"partialFingerprints": {"mastCi/v1": fingerprint}})
    notifications = [
        {"level": "error", "message": _build_message(text)} for text in review.unreadable + review.unjudged
    ]
    run = {
        "tool": {
            "driver": {
                "name": "mast-ci",
                "version": __version__,
                "rules": list(map(_build_rule_descriptor, RULES.values())),
            }
        },
        "invocations": [
            {"executionSuccessful": not notifications, "toolExecutionNotifications": notifications}
        ],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _build_rule_descriptor(rule: SpecRule) -> Json:
    mode = MODES[rule.mode]
    return {
        "id": rule.id,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": f"{rule.summary}. This leads to {mode.id}, {mode.name}."},
        "help": {"text": f"{mode.fix} mast-ci's docs/spec-review.md has an example under {rule.id}."},
        "defaultConfiguration": {"level": rule.severity},
        "properties": {"tags": [mode.id, mode.category]},
    }


def _build_result(finding: SpecFinding) -> Json:
    uri = quote(finding.file, errors="surrogateescape")
    location = {
        "artifactLocation": {"uri": f"file://{uri}" if PurePosixPath(finding.file).is_absolute() else uri},
        "region": {"startLine": finding.line, "snippet": {"text": finding.quote}},
    }
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": _build_message(f"{finding.message} Fix: {finding.rewrite}"),
        "locations": [{"physicalLocation": location}],
        "properties": {"mode": finding.mode, "source": finding.source},
    }


def _build_message(text: str) -> Json:
    """Build a SARIF message, escaping link syntax (`[text](url)`) and placeholders (`{0}`) in `text`."""
    return {"text": text.replace("](", "] (").replace("{", "{{").replace("}", "}}")}
