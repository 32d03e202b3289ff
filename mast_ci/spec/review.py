"""Runs the rules and the LLM review on agent systems. `verdict` applies the policy afterwards."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from mast_ci.errors import MastError
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.results.spec import AgentEdge, AgentSummary, SpecFinding, SpecResults, SystemSummary
from mast_ci.spec.definitions import LoadedDefinitions
from mast_ci.spec.model_review import ModelReview, ModelReviewer, SourceChunk
from mast_ci.spec.redaction import DefinitionRedactor
from mast_ci.spec.rules.base import SpecRule, SpecViolation
from mast_ci.spec.rules.registry import RULES
from mast_ci.spec.system import AgentSystem, build_adjacency_list, find_reachable
from mast_ci.wording import truncate_line

MAX_DIAGRAM_AGENTS = 60
"""A system with more agents is reported without edges."""
MAX_QUOTE_LENGTH = 1000
MAX_MESSAGE_LENGTH = 1000


def _summarize_agents(system: AgentSystem, redact: Callable[[str], str]) -> list[AgentSummary]:
    return [
        AgentSummary(name=redact(agent.name), kind=agent.kind)
        for agent in system.agents
        if agent.kind in ("model", "workflow") or (agent.kind == "human" and system.format != "chatdev")
    ]


def _summarize_edges(system: AgentSystem, redact: Callable[[str], str]) -> list[AgentEdge]:
    visible_names = {agent.name for agent in _summarize_agents(system, str)}
    edges = (
        dict.fromkeys(_iter_edges(system, visible_names)) if len(visible_names) <= MAX_DIAGRAM_AGENTS else {}
    )
    return [
        AgentEdge.model_validate({"source": redact(source), "target": redact(target), "kind": kind})
        for source, target, kind in edges
    ]


def _iter_edges(system: AgentSystem, visible_names: set[str]) -> Iterator[tuple[str, str, str]]:
    """Yield `(source, target, kind)` edges between `visible_names`, collapsing paths through other nodes."""
    broken_edges = {
        (reference.owner, reference.name.value)
        for reference in system.references
        if reference.kind == "agent"
        and reference.owner in visible_names
        and reference.name.value not in reference.known_names
    }
    hidden_names = {agent.name for agent in system.agents} - visible_names
    adjacency = build_adjacency_list(system.links)
    hidden_adjacency = {name: adjacency.get(name, ()) for name in hidden_names}
    for agent in (agent for agent in system.agents if agent.name in visible_names):
        targets = [
            name
            for name in find_reachable(adjacency.get(agent.name, ()), hidden_adjacency)
            if name not in hidden_names
        ]
        yield from (
            (agent.name, name, "passes") for name in targets if (agent.name, name) not in broken_edges
        )
        yield from (
            (agent.name, author.value, "verifies")
            for author in agent.verifies
            if author.value in visible_names
        )
    yield from sorted((str(owner), name, "broken") for owner, name in broken_edges)


@dataclass
class SpecReviewer:
    redactor: DefinitionRedactor
    format_path: Callable[[Path], str]
    """Formats a file path for reports."""
    model_reviewer: ModelReviewer | None = None

    def __post_init__(self) -> None:
        self.format_path = cache(self.format_path)

    def review_definitions(self, definitions: LoadedDefinitions) -> SpecResults:
        systems = definitions.systems
        applicable = [
            (rule, system) for system in systems for rule in RULES.values() if rule.is_applicable(system)
        ]
        findings = [
            self._build_finding(rule, violation, "rule")
            for rule, system in applicable
            for violation in rule.check(system)
        ]
        assessed_rule_ids = {rule.id for rule, _ in applicable}
        model_reviews = self._run_model_reviews(systems)
        reported = {(finding.rule, finding.file, finding.line) for finding in findings}
        model_findings = (
            self._build_finding(rule, violation, "model")
            for model_review in model_reviews
            for rule, violation in model_review.violations
        )
        findings += [
            candidate
            for candidate in model_findings
            if (candidate.rule, candidate.file, candidate.line) not in reported
        ]
        if model_reviews and not any(model_review.errors for model_review in model_reviews):
            assessed_rule_ids |= {rule.id for rule in RULES.values() if rule.model_instruction}
        summaries = [self._summarize_system(system) for system in systems]
        return SpecResults(
            version=FORMAT_VERSION,
            agents=list(dict.fromkeys(agent.name for summary in summaries for agent in summary.agents)),
            findings=list(
                {(item.rule, item.file, item.line, item.message): item for item in findings}.values()
            ),
            unjudged=list(
                dict.fromkeys(
                    self.redactor.redact_text(text) for result in model_reviews for text in result.errors
                )
            ),
            unreadable=list(map(self._format_read_error, definitions.errors)),
            assessed=[rule for rule in RULES if rule in assessed_rule_ids],
            notes=[
                f"The model read `{summary.name}` in parts to fit its context window, "
                "and could not compare the parts."
                for summary, model_review in zip(summaries, model_reviews, strict=False)
                if model_review.was_split
            ],
            systems=summaries,
            model=self.model_reviewer.settings.model if self.model_reviewer else None,
        )

    def _format_read_error(self, error: MastError) -> str:
        file = error.file and self.format_path(Path(error.file))
        return truncate_line(
            self.redactor.redact_text(str(MastError(error.cause, error.remedy, file=file, line=error.line))),
            MAX_MESSAGE_LENGTH,
        )

    def _run_model_reviews(self, systems: Sequence[AgentSystem]) -> list[ModelReview]:
        if not self.model_reviewer:
            return []
        with ThreadPoolExecutor(self.model_reviewer.settings.concurrency) as pool:
            try:
                format_names = [system.format for system in systems]
                return list(
                    pool.map(
                        self.model_reviewer.review_system, format_names, map(self._build_chunks, systems)
                    )
                )
            except BaseException:
                self.model_reviewer.client.stop()
                raise

    def _build_chunks(self, system: AgentSystem) -> list[SourceChunk]:
        """Return one chunk for each file, named without its directory so that cache keys are portable."""
        return [
            SourceChunk(file, file.path.name, "\n".join(self.redactor.redact_lines(file)))
            for file in system.files
        ]

    def _build_finding(
        self, rule: SpecRule, violation: SpecViolation, source: Literal["rule", "model"]
    ) -> SpecFinding:
        lines = self.redactor.redact_lines(violation.location.source)
        line = min(violation.location.line, len(lines))
        return SpecFinding(
            rule=rule.id,
            mode=rule.mode,
            severity=rule.get_severity(violation),
            file=self.format_path(violation.location.source.path),
            line=line,
            quote=lines[line - 1].strip()[:MAX_QUOTE_LENGTH],
            message=truncate_line(self.redactor.redact_text(violation.message), MAX_MESSAGE_LENGTH),
            rewrite=truncate_line(self.redactor.redact_text(violation.rewrite), MAX_MESSAGE_LENGTH),
            agent=violation.agent and self.redactor.redact_text(violation.agent),
            source=source,
        )

    def _summarize_system(self, system: AgentSystem) -> SystemSummary:
        return SystemSummary(
            name=self.redactor.redact_text(system.name),
            format=system.format,
            files=[self.format_path(file.path) for file in system.files],
            agents=_summarize_agents(system, self.redactor.redact_text),
            edges=_summarize_edges(system, self.redactor.redact_text),
        )
