"""The `judge:` section of `mast.yml`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from mast_ci.errors import suggest_name
from mast_ci.parsing.field_types import AnyCase, ModeId, ModeOrCategoryId, OneOrMany, Seconds, check_url
from mast_ci.parsing.validation import StrictModel, create_key_error
from mast_ci.taxonomy import CATEGORIES, CUSTOM_PREFIX, MODES, Mode, parse_mode


def validate_base_url(url: str) -> str:
    return check_url(url).rstrip("/").removesuffix("/chat/completions")


def _validate_custom_mode_id(text: str) -> str:
    if not text.strip().upper().startswith(CUSTOM_PREFIX):
        raise ValueError(f"'{text}' is not a valid custom mode id. Start it with {CUSTOM_PREFIX}.")
    return parse_mode(text)


def _validate_category(text: str) -> str:
    if text not in CATEGORIES:
        raise ValueError(f"'{text}' is not a category. Use one of: {', '.join(CATEGORIES)}.")
    return text


def _normalize_admission(text: str) -> str:
    if not any(character.isalpha() for character in text):
        raise ValueError(
            f"'{text}' contains no letters. Write a phrase that your agent uses, such as 'leider'."
        )
    return " ".join(text.casefold().split())


class CustomMode(StrictModel):
    """A user-defined failure mode for the LLM judge."""

    id: Annotated[str, AfterValidator(_validate_custom_mode_id)]
    """Starts with X-."""
    name: str
    """The name shown in reports."""
    category: Annotated[ModeOrCategoryId, AfterValidator(_validate_category)]
    """FC1, FC2 or FC3. The limits of that category apply to the mode."""
    definition: str
    """What the judge looks for."""
    border: str = ""
    """Similar behaviour that is not this mode."""
    example: str = ""
    """A one-sentence example."""
    fix: str = ""
    """The advice shown in reports."""


class JudgeExample(StrictModel):
    """A labelled example that is included in the judge's prompt."""

    text: str
    """What happened, or an excerpt of a trace."""
    modes: Annotated[list[ModeId], OneOrMany]
    """The expected modes. Empty if the behaviour is correct."""
    reason: str = ""
    """Why those modes are expected."""


class JudgeBudgetSettings(StrictModel):
    tokens: int | None = Field(None, ge=0)
    """The maximum of input plus output tokens."""
    requests: int | None = Field(None, ge=0)
    """The maximum number of requests, including votes and retries."""


class JudgeSettings(StrictModel):
    model: str | None = None
    """The judge model, or `auto` for the agent's own model and key. If unset, only the rules judge."""
    base_url: Annotated[str, AfterValidator(validate_base_url)] | None = None
    """Any OpenAI-compatible server."""
    scope: Annotated[Literal["failures", "all"], AnyCase] | None = None
    """`failures` or `all`. The default is failures, and passes with a failed call or a possible finding."""
    concurrency: int = Field(8, ge=1, le=256)
    """The maximum number of concurrent requests."""
    cache_dir: str = ".mast-cache"
    """Relative to this file."""
    votes: int = Field(3, ge=1, le=9)
    """The most votes on a suspected mode that can block: the review, then separate questions about it."""
    context_tokens: int = Field(128_000, ge=4096)
    """The model's context length. A longer trace is split into windows."""
    timeout: Seconds = 300
    """The timeout for one request, in seconds."""
    budget: JudgeBudgetSettings = Field(default_factory=JudgeBudgetSettings)
    """The usage limit for one command. Runs beyond it are unjudged."""
    guidance: str = ""
    """Domain knowledge to add to the judge's prompt."""
    examples: Annotated[list[JudgeExample], OneOrMany] = []
    """Labelled examples to add to the judge's prompt."""
    modes: Annotated[list[CustomMode], OneOrMany] = []
    """Custom failure modes."""
    admissions: Annotated[list[Annotated[str, AfterValidator(_normalize_admission)]], OneOrMany] = []
    """Phrases, in any language, with which your agent admits a failure. The offline rules use them."""

    @property
    def is_auto(self) -> bool:
        """Whether the judge uses the agent's model. With a `base_url`, `auto` is a model of that server."""
        return self.model == "auto" and not self.base_url

    @property
    def custom_modes(self) -> list[Mode]:
        return [Mode(**dict(mode)) for mode in self.modes]

    @model_validator(mode="after")
    def _validate_mode_ids(self) -> Self:
        known = list(MODES)
        for mode in self.modes:
            if mode.id in known:
                raise create_key_error("modes", f"the mode '{mode.id}' is defined twice. Keep one of them.")
            known.append(mode.id)
        for name in (name for example in self.examples for name in example.modes):
            if name not in known:
                raise create_key_error(
                    "examples", f"the mode '{name}' is not defined. {suggest_name(name, known)}"
                )
        return self
