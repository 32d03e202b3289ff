"""The models of a policy file: limits, regression settings, waivers and the `spec` section."""

from collections.abc import Mapping
from datetime import date
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    StringConstraints,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from mast_ci.format_version import FORMAT_VERSION
from mast_ci.parsing.field_types import (
    AnyCase,
    Date,
    ModeId,
    ModeOrCategoryId,
    OneOrMany,
    Proportion,
    RelativeIncrease,
    Seconds,
    Version,
    check_magnitude,
)
from mast_ci.parsing.validation import StrictModel, create_key_error
from mast_ci.taxonomy import Mode, parse_mode_or_category
from mast_ci.wording import format_percent, truncate_line

NonEmptyString = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def matches_glob(name: str, pattern: str | None) -> bool:
    """Return whether `name` equals or matches `pattern`. A `pattern` of None matches every name."""
    return pattern is None or name == pattern or fnmatchcase(name, pattern)


def contains_quote(text: str, quote: str | None) -> bool:
    """Return whether `text` contains `quote`, ignoring case, whitespace and apostrophe style. None always
    matches.
    """
    return quote is None or _normalize_text(quote) in _normalize_text(text)


def _normalize_text(text: str) -> str:
    return " ".join(text.replace("’", "'").casefold().split())


class BaseWaiver(StrictModel):
    reason: NonEmptyString
    """Why the failure is accepted. Reports show it."""
    expires: Date | None = None
    """The last day on which the waiver applies."""

    def is_expired(self, today: date) -> bool:
        return self.expires is not None and today > self.expires


class Waiver(BaseWaiver):
    mode: ModeOrCategoryId | None = None
    """The mode to waive. Without it, the scenario's modes, failures and errors are all waived."""
    scenario: NonEmptyString | None = None
    """An id or a glob. Without one, the waiver covers the mode in every scenario."""
    quote: NonEmptyString | None = None
    """Limits the waiver to findings whose quote contains this text."""

    @model_validator(mode="after")
    def _require_selector(self) -> Self:
        if not (self.mode or self.scenario or self.quote):
            raise ValueError("the waiver has no selector. Set 'scenario', 'mode' or 'quote'.")
        return self

    @property
    def description(self) -> str:
        selector = " ".join(filter(None, (self.mode, self.quote and f'"{truncate_line(self.quote, 60)}"')))
        return " in ".join(filter(None, (selector, self.scenario and f"`{self.scenario}`")))


def _allow_null(schema: dict[str, Any]) -> None:
    for name, field in schema["properties"].items():
        annotations = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
        schema["properties"][name] = annotations | {"anyOf": [field, {"type": "null"}]}


class PolicySection(StrictModel):
    """A section whose keys default to no requirement. An explicit `null` resets an inherited key."""

    model_config = ConfigDict(json_schema_extra=_allow_null)

    _null_keys: frozenset[str] = PrivateAttr(frozenset())

    @model_validator(mode="wrap")
    @classmethod
    def _record_null_keys(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return handler(data)
        null_keys = {
            key for key, value in data.items() if value is None and str(key).lower() in cls.model_fields
        }
        section = handler({key: value for key, value in data.items() if key not in null_keys})
        section._null_keys = frozenset(key.lower() for key in null_keys)
        return section

    def merge_onto(self, parent: Self) -> Self:
        """Return this section merged onto `parent`: mappings merge by key, waivers concatenate, other values
        override.
        """
        merged = {name: value for name, value in parent if name not in self._null_keys}
        for name in self.model_fields_set:
            value_override, inherited = getattr(self, name), merged.get(name)
            if isinstance(inherited, PolicySection):
                value_override = value_override.merge_onto(inherited)
            elif isinstance(inherited, dict):
                value_override = inherited | value_override
            elif name == "waivers" and inherited:
                value_override = inherited + value_override
            merged[name] = value_override
        return type(self)().model_copy(update=merged)


Severity = Literal["error", "warning", "note"]
RuleId = Annotated[NonEmptyString, AnyCase]
SeverityOverride = Annotated[
    Literal[Severity, "off"], AnyCase, BeforeValidator(lambda value: "off" if value is None else value)
]


class SpecWaiver(BaseWaiver):
    rule: RuleId
    """The id of a spec rule."""
    file: NonEmptyString | None = None
    """A path or a glob. Without one, every file."""
    agent: NonEmptyString | None = None
    """A name or a glob. Without one, every agent."""


class SpecPolicy(PolicySection):
    block_on: Annotated[Severity, AnyCase] = "error"
    """The lowest severity that blocks."""
    rules: dict[RuleId, SeverityOverride] = {}
    """Overrides a rule's severity, or disables it with `off`."""
    waivers: Annotated[list[SpecWaiver], OneOrMany] = []
    """Known findings that do not block."""


def expand_mode_ids(mode_id: str, modes: Mapping[str, Mode]) -> set[str]:
    """Return the ids of the modes in the category `mode_id`, or `mode_id` itself if it is a mode."""
    return {mode.id for mode in modes.values() if mode.category == mode_id} or {mode_id}


class ModeLimit(StrictModel):
    max: NonNegativeInt | None = None
    """The maximum number of runs that show the mode."""
    max_rate: Proportion | None = None
    """The maximum proportion of runs that show the mode."""
    if_assessed: bool = False
    """Skip the limit, rather than leave it undecided, where runs could not be assessed for its mode."""

    @model_validator(mode="wrap")
    @classmethod
    def _require_bound(cls, data: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        limit = handler(data) if isinstance(data, dict | ModeLimit) else None
        if limit is None or (limit.max is None and limit.max_rate is None):
            raise ValueError(
                "the limit sets neither 'max' nor 'max_rate'. Write it like {max: 0} or {max_rate: 20%}."
            )
        return limit

    def __str__(self) -> str:
        if 0 in (self.max, self.max_rate):
            return "none allowed"
        bounds = (f"{self.max:,}" if self.max else "", format_percent(self.max_rate) if self.max_rate else "")
        return "at most " + " and ".join(filter(None, bounds))


class ThresholdRules(PolicySection):
    min_pass_rate: Proportion | None = None
    """The minimum proportion of runs that pass."""
    max_failed: Annotated[NonNegativeInt, AfterValidator(check_magnitude)] | None = None
    """The maximum number of failed runs."""
    limits: dict[ModeOrCategoryId, ModeLimit | None] = {}
    """Limits by failure mode or category."""
    max_tokens_per_run: Annotated[PositiveInt, AfterValidator(check_magnitude)] | None = None
    """The maximum token count of one run."""
    max_seconds_per_run: Seconds | None = None
    """The maximum duration of one run."""

    @field_validator("limits", mode="wrap")
    @classmethod
    def _reject_duplicate_limits(cls, data: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        limits = handler(data)
        remaining_ids = set(limits)
        for key in data:
            if (mode_id := parse_mode_or_category(key)) not in remaining_ids:
                raise create_key_error(key, f"{mode_id} has two limits. Keep one of them.")
            remaining_ids.remove(mode_id)
        return limits

    @property
    def active_limits(self) -> dict[str, ModeLimit]:
        return {mode_id: limit for mode_id, limit in self.limits.items() if limit}


class RegressionPolicy(PolicySection):
    false_alarm: Annotated[Proportion, Field(gt=0, le=0.5)] = 0.05
    """The maximum probability of blocking a pull request that changes nothing."""
    tokens: RelativeIncrease | None = None
    """The maximum increase in mean tokens per run over the base, such as `+25%`."""
    usd: RelativeIncrease | None = None
    """The maximum increase in mean cost per run."""
    seconds: RelativeIncrease | None = None
    """The maximum increase in mean duration per run."""


class Policy(ThresholdRules):
    version: Version = FORMAT_VERSION
    """The format's version."""
    extends: NonEmptyString | None = None
    """A preset, or a file relative to this one."""
    advisory: bool = False
    """Report the verdict, but never block."""
    on_undecided: Annotated[Literal["block", "warn"], AnyCase] = "block"
    """`block`, or `warn` to exit 0 with a warning."""
    fatal: Annotated[list[ModeId], OneOrMany] = []
    """The modes whose increase is a regression."""
    regression: RegressionPolicy | None = None
    """With a baseline: block when the pass rate falls or a fatal mode rises."""
    without_baseline: ThresholdRules = ThresholdRules.model_construct()
    """Rules that apply only when there is nothing to compare with."""
    waivers: Annotated[list[Waiver], OneOrMany] = []
    """Known failures that do not block."""
    spec: SpecPolicy = SpecPolicy.model_construct()
    """What blocks in the review of agent definitions."""

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True, exclude={"extends"})

    def get_gated_modes(self, modes: Mapping[str, Mode]) -> set[str]:
        """Return the ids of the `modes` that are fatal or have a limit, directly or by category."""
        gated_ids = {*self.fatal, *self.active_limits, *self.without_baseline.active_limits}
        return {mode.id for mode in modes.values() if not gated_ids.isdisjoint((mode.id, mode.category))}
