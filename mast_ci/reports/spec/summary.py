"""The view model of a review: summary text, checklist and Mermaid diagrams."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mast_ci.reports.formatting import describe_usage, format_headline
from mast_ci.reports.markdown import EscapedMarkdown, sanitize_url
from mast_ci.reports.sanitize import sanitize_line
from mast_ci.results.spec import SpecFinding, SpecResults, SystemSummary
from mast_ci.spec.rules.base import RuleTopic
from mast_ci.spec.rules.registry import RULES
from mast_ci.spec.verdict import format_severity_counts
from mast_ci.wording import format_count

MAX_NODES = 40
MAX_EDGES = 100
MAX_LABEL_LENGTH = 40

_SHAPES = {"model": '("{}")', "human": '(["{}"])', "workflow": '[["{}"]]', "outside": '(["{}"])'}
_ARROWS = {"passes": "-->", "verifies": "-. verifies .->", "broken": "-. missing .-x"}
_MERMAID_SYNTAX = re.compile(r"[^\w ]|(?<![^\W_])_|_(?![^\W_])")
MAX_LINE_LENGTH = 1200


def render_diagram(system: SystemSummary) -> EscapedMarkdown:
    """Render `system` as a fenced Mermaid flowchart, or as nothing if it is empty or too large.

    The block must start on its own line. Agent names are escaped.
    """
    kinds: dict[str, str] = {agent.name: agent.kind for agent in system.agents}
    endpoints = (name for edge in system.edges for name in (edge.source, edge.target))
    kinds |= {name: "outside" for name in endpoints if name not in kinds}
    if not (kinds and len(kinds) <= MAX_NODES and len(system.edges) <= MAX_EDGES):
        return EscapedMarkdown()
    node_ids = {name: f"n{index}" for index, name in enumerate(kinds)}
    lines = [
        f"flowchart {'LR' if system.edges and len(kinds) <= 6 else 'TD'}",
        *(
            f"  {node_ids[name]}{_SHAPES[kind].format(_escape_node_label(name))}"
            for name, kind in kinds.items()
        ),
        *(f"  {node_ids[edge.source]} {_ARROWS[edge.kind]} {node_ids[edge.target]}" for edge in system.edges),
    ]
    for name in dict.fromkeys(edge.target for edge in system.edges if edge.kind == "broken"):
        lines.append(f"  style {node_ids[name]} stroke:#d1242f,stroke-dasharray:4")
    return EscapedMarkdown("\n".join(["```mermaid", *lines, "```"]))


def _escape_node_label(name: str) -> str:
    return (
        _MERMAID_SYNTAX.sub(lambda match: f"#{ord(match[0])};", sanitize_line(name, MAX_LABEL_LENGTH))
        or "unnamed"
    )


@dataclass(frozen=True)
class ChecklistRow:
    """The result of one rule topic in the checklist."""

    topic: str
    status: str
    """`violated`, `holds`, `skipped`, or `undecided` if no finding blocks."""
    text: str


class SpecSummary:
    """The `spec` template variable."""

    def __init__(self, review: SpecResults) -> None:
        self.review = review

    @property
    def headline(self) -> str:
        return format_headline(self.review.verdict, self.review.blocks)

    @property
    def counts(self) -> str:
        review = self.review
        agent_count = sum(len(system.agents) for system in review.systems)
        scope = format_count(len(review.systems), "system") + (
            f" with {format_count(agent_count, 'agent')}" if agent_count else ""
        )
        waived = f", and {len(self.waived):,} waived" if self.waived else ""
        return f"Reviewed {scope}: {format_severity_counts(review.findings) or 'no finding'}{waived}."

    @property
    def method(self) -> str:
        review, usage = self.review, self.review.usage
        if not review.model:
            return "Rules checked the structure. Set --model to review the instructions too."
        cost = f": {describe_usage(usage)}" if usage.requests or usage.cached else ""
        return f"Reviewed by rules and `{review.model}`{cost}."

    @property
    def waived(self) -> list[SpecFinding]:
        return [finding for finding in self.review.set_aside if finding.waiver]

    @property
    def warnings(self) -> list[str]:
        """The read errors, followed by the LLM review's errors and the notices."""
        review = self.review
        return [*review.unreadable, *review.unjudged, *(notice.message for notice in review.notices)]

    @cached_property
    def checklist(self) -> list[ChecklistRow]:
        return [self._build_checklist_row(topic) for topic in RuleTopic]

    @cached_property
    def diagrams(self) -> list[tuple[SystemSummary, str]]:
        """Each system with its Mermaid diagram. Systems with findings come first."""
        files = {finding.file for finding in self.review.findings}
        systems = sorted(self.review.systems, key=lambda system: files.isdisjoint(system.files))
        return [(system, diagram) for system in systems if (diagram := render_diagram(system))]

    def get_template_variables(self, run_url: str | None) -> dict[str, object]:
        return {"spec": self, "run_url": sanitize_url(run_url)}

    def _build_checklist_row(self, topic: RuleTopic) -> ChecklistRow:
        rules = [rule for rule in RULES.values() if rule.topic == topic]
        rule_ids = {rule.id for rule in rules}
        if findings := [finding for finding in self.review.findings if finding.rule in rule_ids]:
            return ChecklistRow(
                topic,
                "violated" if any(item.blocks for item in findings) else "undecided",
                format_severity_counts(findings),
            )
        if any(finding.rule in rule_ids for finding in self.waived):
            return ChecklistRow(topic, "skipped", "Waived")
        passed_checks = {check.rule for check in self.review.checks if check.status == "holds"}
        if passed_checks.isdisjoint(f"spec.{name}" for name in rule_ids):
            return ChecklistRow(topic, "skipped", "Not assessed")
        is_fully_reviewed = "spec.model" in passed_checks or not any(rule.model_instruction for rule in rules)
        return ChecklistRow(topic, "holds", "No finding" if is_fully_reviewed else "No finding by the rules")


def format_finding_heading(finding: SpecFinding) -> str:
    """Format `finding` as a compiler diagnostic, which editors and problem matchers can link."""
    location = f"{finding.file}:{finding.line}"
    return sanitize_line(
        f"{location}: {finding.severity}: {finding.message} [{format_finding_label(finding)}]",
        2 * MAX_LINE_LENGTH,
    )


def format_finding_label(finding: SpecFinding) -> str:
    return f"{finding.rule}, {finding.mode}{', by the model' if finding.source == 'model' else ''}"


def format_findings(findings: Sequence[SpecFinding]) -> list[str]:
    return [
        line
        for finding in findings
        for line in (
            format_finding_heading(finding),
            f"  {finding.line} | {sanitize_line(finding.quote, 200)}",
            f"  fix: {sanitize_line(finding.rewrite, MAX_LINE_LENGTH)}",
        )
    ]
