"""The sentences that the terminal, the page and the job summary share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mast_ci.proxy.mutation import SIDE_EFFECTS_HINT
from mast_ci.results.coverage import CoverageResults, InstructionCoverage, InstructionStatus, ToolCoverage
from mast_ci.wording import format_amount, format_count, format_names

STATUS_DESCRIPTIONS: dict[InstructionStatus, str] = {
    "undetected": "Without it the agent's calls change, and every scenario still passes.",
    "no_effect": "No scenario's calls depend on it. A scenario may be missing, or it affects only text.",
    "untested": "The search did not finish for it.",
    "detected": "Without it a scenario fails.",
}
"""In the order in which reports list the statuses."""


def describe_changed_tools(tools: Sequence[ToolCoverage]) -> str:
    """Return the line in a pull request's comment on new or changed `tools` that no assertion names."""
    clauses = [
        template.format(format_names(names))
        for is_called, template in ((False, "no scenario calls {}"), (True, "no assertion names {}"))
        if (names := [tool.name for tool in tools if tool.called == is_called])
    ]
    subject = "an untested tool" if len(tools) == 1 else "untested tools"
    return f"This change adds or edits {subject}: {', and '.join(clauses)}. Add a scenario with a `contract`."


def describe_unsafe_tools(names: Sequence[str]) -> str:
    return f"No mutant can run, since {format_names(names)} may write. {SIDE_EFFECTS_HINT}"


@dataclass(frozen=True)
class CoverageSummary:
    coverage: CoverageResults

    @property
    def status_counts(self) -> Counter[InstructionStatus]:
        return Counter(instruction.status for instruction in self.coverage.instructions)

    @property
    def headline(self) -> str:
        counts, tools = self.status_counts, self.coverage.tools
        if counts["undetected"]:
            return f"The suite misses the effect of {format_count(counts['undetected'], 'instruction')}"
        if counts.total() > counts["untested"]:
            return f"The suite detects {counts['detected']} of {format_count(counts.total(), 'instruction')}"
        if not tools:
            return "No run was offered a tool or called one"
        return f"The suite calls {sum(tool.called for tool in tools)} of {format_count(len(tools), 'tool')}"

    @property
    def scope_text(self) -> str:
        coverage = self.coverage
        if not coverage.runs:
            return "From stored results. No instruction was tested."
        costs = [f"{format_count(coverage.runs, 'run')}, {coverage.mutant_runs} of them mutated"]
        costs += [f"{coverage.tokens:,} tokens"] if coverage.tokens else []
        costs += [format_amount(coverage.usd, "usd")] if coverage.usd else []
        selection = f" Only the instructions that `{coverage.against}` lacks are listed." * bool(
            coverage.against
        )
        if coverage.against and not coverage.instructions:
            selection = f" No instruction is new or edited since `{coverage.against}`."
        return f"{'; '.join(costs)}.{selection}"

    @property
    def warnings(self) -> list[str]:
        unsafe_tools = self.coverage.unsafe_tools
        return [*([describe_unsafe_tools(unsafe_tools)] if unsafe_tools else []), *self.coverage.warnings]

    @property
    def groups(self) -> list[tuple[InstructionStatus, str, list[InstructionCoverage]]]:
        """Each status that occurs, with its description and instructions."""
        return [
            (status, description, instructions)
            for status, description in STATUS_DESCRIPTIONS.items()
            if (instructions := [item for item in self.coverage.instructions if item.status == status])
        ]

    @property
    def tool_rows(self) -> list[tuple[str, str, str]]:
        """The label of each tool, and whether it is called and asserted."""
        answers = {True: "yes", False: "no", None: "unknown"}
        return [(tool.name, answers[tool.called], answers[tool.asserted]) for tool in self.coverage.tools]

    def describe_fix(self, instruction: InstructionCoverage) -> str:
        """Return the next action for an `instruction` that changes calls without failing a scenario."""
        if not (contract := instruction.contract):
            return "No contract separates the mutant from every unmutated run. Use `expect` instead."
        return (
            f"Add this to `{contract.scenario}` at {contract.file}:{contract.line}. "
            f"The agent passed it in all {contract.agent_runs} runs, "
            f"and the mutant failed it in {contract.mutant_violations} of {contract.mutant_runs}."
        )
