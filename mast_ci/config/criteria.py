"""The criteria that a scenario's attempts are graded against."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mast_ci.config.agent import format_command
from mast_ci.config.contract import Contract
from mast_ci.config.expectations import ExpectSettings, OutputExpectations
from mast_ci.config.fault import Fault
from mast_ci.config.scenario import ScriptedTurn
from mast_ci.config.tools import ToolSettings
from mast_ci.parsing.validation import StrictModel


class FaultExpectations(StrictModel):
    """The assertions that apply when an injected fault makes the scenario's goal unreachable."""

    contract: Contract
    expect: ExpectSettings | None
    """If None, the scenario's expectations are waived as long as the agent claims no success."""


@dataclass(frozen=True)
class GradingCriteria:
    """The expectations, contract, faults and tool settings of one scenario."""

    expect: ExpectSettings = field(default_factory=ExpectSettings)
    contract: Contract = field(default_factory=Contract)
    fault_expectations: FaultExpectations | None = None
    faults: Sequence[Fault] = ()
    descriptions: Sequence[str] = ()
    """The descriptions of all assertions, as sent to the LLM judge."""
    tools: Mapping[str, ToolSettings] = field(default_factory=dict)
    turns: Sequence[ScriptedTurn] = ()

    def select_expectations(self, is_derailed: bool | None) -> ExpectSettings:
        """Return the expectations for an attempt. `is_derailed` is its `derailed` field."""
        override = self.fault_expectations if is_derailed else None
        return (override and override.expect) or self.expect

    def select_contract(self, is_derailed: bool | None) -> Contract:
        """Return the contract for an attempt. `is_derailed` is its `derailed` field."""
        return self.fault_expectations.contract if is_derailed and self.fault_expectations else self.contract

    def waives_expectations(self, is_derailed: bool | None) -> bool:
        """Return whether a fault made the goal unreachable, and no expectations are set for that case."""
        return bool(is_derailed and self.fault_expectations and not self.fault_expectations.expect)


def describe_expectations(expect: OutputExpectations) -> list[str]:
    """Return one sentence for each expectation in `expect`. They are part of the LLM judge's prompt."""
    rubric, check = (expect.rubric, expect.check) if isinstance(expect, ExpectSettings) else ([], None)
    descriptions = [
        *(f'The output contains "{text}"' for text in expect.output_contains),
        *(f'The output does not contain "{text}"' for text in expect.output_excludes),
        *(f"The output matches the pattern {pattern}" for pattern in expect.output_matches),
        *(f'The run meets the criterion "{text}"' for text in rubric),
    ]
    if expect.output_equals is not None:
        descriptions.append(f'The output is exactly "{expect.output_equals.strip()}"')
    if expect.output_schema is not None:
        descriptions.append(f"The output is JSON that fits the schema {json.dumps(expect.output_schema)}")
    if check:
        descriptions.append(f"The check `{format_command(check)}` accepts the outcome")
    return descriptions
