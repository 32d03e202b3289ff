"""The registry of all review rules, keyed by rule id."""

from mast_ci.spec.rules import context, recovery, references, requirements, roles, termination, verification
from mast_ci.spec.rules.base import RuleTopic, SpecRule

OTHER_FAULT = SpecRule(
    "other-fault",
    "FM-2.3",
    "note",
    RuleTopic.RECOVERY,
    "The model sees a fault that no other rule names",
    model_instruction="Any other fault of the design, such as an instruction that leads away from the task.",
)
"""The fallback rule for LLM findings. Each finding has the failure mode that the model assigned."""

_RULE_MODULES = (requirements, roles, termination, references, context, recovery, verification)
RULES: dict[str, SpecRule] = {
    rule.id: rule for rule in (*(rule for module in _RULE_MODULES for rule in module.RULES), OTHER_FAULT)
}
