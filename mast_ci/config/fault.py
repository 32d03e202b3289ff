"""One entry of `faults` or of `fault_matrix`."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from mast_ci.errors import suggest_name
from mast_ci.files import compute_fingerprint
from mast_ci.parsing.field_types import AnyCase, Proportion, Seconds
from mast_ci.parsing.validation import StrictModel, create_key_error

FaultKind = Literal[
    "error",
    "timeout",
    "rate_limit",
    "auth_expired",
    "empty",
    "partial",
    "malformed",
    "schema_drift",
    "text",
    "model_429",
    "model_500",
    "model_delay",
    "model_cut",
    "input_typos",
    "input_noise",
    "input_dates",
    "input_numbers",
]
FaultTarget = Literal["tool", "model", "input"]

ERROR_FAULT_KINDS = ("error", "timeout", "rate_limit", "auth_expired")
"""The tool fault kinds that report a failed call to the model."""
_CORRUPTING_FAULT_KINDS = ("partial", "malformed", "schema_drift")


def _parse_fault_kind(value: Any) -> Any:
    kind = str(value).strip().lower().replace("-", "_").replace(" ", "_")
    if kind not in get_args(FaultKind):
        raise ValueError(f"'{value}' is not a fault kind. {suggest_name(kind, get_args(FaultKind))}")
    return kind


class Fault(StrictModel):
    kind: Annotated[FaultKind, BeforeValidator(_parse_fault_kind)]
    """What goes wrong: in a tool's result, in the model's API (`model_`), or in the input (`input_`)."""
    tool: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,100}$")] | None = None
    """The tool whose result is replaced, in which `*` is a wildcard. Without it, every tool."""
    call: int | None = Field(default=None, ge=1)
    """Only this call of the tool or the model, counted from 1. Without it or `chance`, every call."""
    chance: Proportion | None = None
    """The proportion of calls that get the fault, or of trials for an input fault."""
    text: str | None = None
    """The result for `kind: text`, or the message of an error."""
    seconds: Seconds = 5
    """How long `model_delay` waits."""
    phase: Annotated[Literal["before", "after"], AnyCase] = "before"
    """For an MCP tool: `before` keeps it from running, and `after` runs it and replaces its response."""

    @model_validator(mode="after")
    def _validate_keys_for_kind(self) -> Self:
        applies = {
            "tool": self.target == "tool",
            "phase": self.target == "tool",
            "call": self.target != "input",
            "text": self.kind in ("text", *ERROR_FAULT_KINDS),
            "seconds": self.kind == "model_delay",
        }
        for key in sorted(self.model_fields_set):
            if not applies.get(key, True):
                raise create_key_error(key, f"'{key}' does not apply to the kind '{self.kind}'. Remove it.")
        if self.kind == "text" and self.text is None:
            raise create_key_error("kind", "the kind 'text' requires the key 'text'. Add `text: ...`.")
        if (
            self.kind in _CORRUPTING_FAULT_KINDS
            and self.phase == "before"
            and "phase" in self.model_fields_set
        ):
            raise create_key_error(
                "phase", f"the kind '{self.kind}' changes the tool's result. Remove 'phase'."
            )
        if self.call and self.chance is not None:
            raise create_key_error("chance", "'call' and 'chance' are mutually exclusive. Keep one of them.")
        return self

    @property
    def target(self) -> FaultTarget:
        if self.kind.startswith("model_"):
            return "model"
        return "input" if self.kind.startswith("input_") else "tool"

    @property
    def needs_tool_result(self) -> bool:
        """Whether the tool runs before the fault applies."""
        return self.phase == "after" or self.kind in _CORRUPTING_FAULT_KINDS

    @property
    def label(self) -> str:
        """The name of the fault in reports. It omits `text`, which may be long or secret."""
        details = [
            *([f"{self.seconds:g}s"] if self.kind == "model_delay" else []),
            *([f"text {compute_fingerprint(self.text)[:4]}"] if self.text is not None else []),
            *([f"call {self.call}"] if self.call else []),
            *([f"{self.chance * 100:g}%"] if self.chance is not None else []),
            *(["after"] if self.phase == "after" else []),
        ]
        name = f"{self.tool or 'any tool'}: {self.kind}" if self.target == "tool" else self.kind
        return f"{name} ({', '.join(details)})" if details else name
