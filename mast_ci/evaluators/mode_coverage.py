"""The offline rules and contract keys that can detect each failure mode."""

from dataclasses import dataclass

from mast_ci.config.contract import Contract
from mast_ci.evaluators.contracts.evaluator import CONTRACT_KEYS
from mast_ci.evaluators.rules.registry import RULES


@dataclass(frozen=True, slots=True)
class ModeCoverage:
    """The offline checks for one mode. The LLM judge covers every mode."""

    rules: dict[str, str]
    """The summary of each rule, by rule id."""
    contracts: dict[str, str]
    """The description of each contract key, by key name."""

    @property
    def is_detectable_offline(self) -> bool:
        return bool(self.rules or self.contracts)


def get_mode_coverage(mode: str) -> ModeCoverage:
    descriptions = {name: field.description or "" for name, field in Contract.model_fields.items()}
    return ModeCoverage(
        rules={rule.id: rule.summary for rule in RULES if rule.mode == mode},
        contracts={key.name: descriptions[key.name] for key in CONTRACT_KEYS if key.mode == mode},
    )
