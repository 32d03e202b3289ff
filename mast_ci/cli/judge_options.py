"""The LLM judge's command-line options, shared by every command that can use a judge."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

from mast_ci.config.judge import JudgeSettings, validate_base_url
from mast_ci.config.policy import Policy
from mast_ci.errors import MastError
from mast_ci.evaluators.judge.auto_judge import AutoJudge
from mast_ci.evaluators.judge.llm_judge import LLMJudge
from mast_ci.llm.client import LLMClient, RequestRouting
from mast_ci.llm.connection import LLMEndpoint
from mast_ci.taxonomy import MODES
from mast_ci.traces.redaction.redactor import Redactor

_FILE_PATH = click.Path(dir_okay=False, path_type=Path)
_OPTIONS = (
    click.option(
        "--model",
        metavar="NAME",
        help="The judge's model, or auto for the agent's. Without one, only the rules judge.",
    ),
    click.option("--base-url", metavar="URL", help="An OpenAI-compatible server for the judge."),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 256),
        metavar="N",
        help="The maximum number of concurrent judge requests. Default: 8.",
    ),
    click.option(
        "--cache-dir",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="The judge's response cache directory. Default: .mast-cache.",
    ),
    click.option(
        "--scope",
        type=click.Choice(["failures", "all"], case_sensitive=False),
        help="Which runs the model reads. By default it reads failures and suspicious passes.",
    ),
    click.option(
        "--votes",
        type=click.IntRange(1, 9),
        metavar="N",
        help="The most votes on a suspected mode that can block. Default: 3.",
    ),
    click.option("--budget-tokens", type=click.IntRange(0), metavar="N", help="Spend at most N tokens."),
    click.option("--budget-requests", type=click.IntRange(0), metavar="N", help="Send at most N requests."),
    click.option("--dry-run", is_flag=True, help="Estimate the judge's requests and tokens, and send none."),
    click.option(
        "--batch-out", type=_FILE_PATH, help="Write the judge's requests as an OpenAI batch; send none."
    ),
    click.option(
        "--batch-in", type=_FILE_PATH, multiple=True, help="Read the judge's responses from a batch."
    ),
)


@dataclass(frozen=True)
class JudgeFlags:
    model: str | None = None
    base_url: str | None = None
    concurrency: int | None = None
    cache_dir: Path | None = None
    scope: str | None = None
    votes: int | None = None
    budget_tokens: int | None = None
    budget_requests: int | None = None
    dry_run: bool = False
    batch_out: Path | None = None
    batch_in: tuple[Path, ...] = ()

    def override_settings(self, settings: JudgeSettings) -> JudgeSettings:
        """Apply the flags to `settings`. An empty value, as from an unset CI variable, is ignored."""
        budget = _drop_empty_values(tokens=self.budget_tokens, requests=self.budget_requests)
        update = _drop_empty_values(
            model=self.model,
            base_url=self.base_url and _validate_url(self.base_url, "--base-url"),
            concurrency=self.concurrency,
            cache_dir=self.cache_dir and str(self.cache_dir.absolute()),
            scope=self.scope,
            votes=self.votes,
            budget=settings.budget.model_copy(update=budget),
        )
        return settings.model_copy(update=update)

    @property
    def command_line_arguments(self) -> list[str]:
        """The flags that another command needs to reproduce this judge."""
        values = _drop_empty_values(model=self.model, base_url=self.base_url, scope=self.scope)
        return [
            argument
            for name, value in values.items()
            for argument in (f"--{name.replace('_', '-')}", str(value))
        ]

    def create_judge(
        self, settings: JudgeSettings, policy: Policy, redactor: Redactor, suite_directory: Path
    ) -> LLMJudge | None:
        """Return the LLM judge, or None if no model is set. `suite_directory` contains `mast.yml`."""
        if not (settings := self._resolve_settings(settings)).model:
            return None
        create = (
            AutoJudge if settings.is_auto else functools.partial(LLMJudge, api_key=_read_api_key(settings))
        )
        return create(
            settings,
            cache_dir=suite_directory / settings.cache_dir,
            confirm_modes=policy.get_gated_modes(MODES | {mode.id: mode for mode in settings.custom_modes}),
            redactor=redactor,
            routing=self._build_route(),
        )

    def create_client(
        self, model: str, settings: JudgeSettings, redactor: Redactor, suite_directory: Path
    ) -> LLMClient:
        """Return a client for `model` on the judge's endpoint, for a job without a judge model."""
        settings = replace(self, model=model)._resolve_settings(settings)
        cache_dir = suite_directory / settings.cache_dir
        return LLMClient(
            settings,
            api_key=_read_api_key(settings),
            cache_dir=cache_dir,
            redactor=redactor,
            routing=self._build_route(),
        )

    def _resolve_settings(self, settings: JudgeSettings) -> JudgeSettings:
        settings = self.override_settings(settings)
        if not settings.model and (self.dry_run or self.batch_out or self.batch_in):
            remedy = "Set --model, or judge.model in mast.yml."
            raise MastError("--dry-run, --batch-out and --batch-in need a model", remedy)
        if self.batch_out and self.batch_out.resolve() in [path.resolve() for path in self.batch_in]:
            raise MastError(
                f"--batch-out={self.batch_out} would overwrite a --batch-in file", "Use a different path."
            )
        if settings.is_auto:
            return settings
        if settings.model and not settings.base_url and (url := os.environ.get("OPENAI_BASE_URL")):
            return settings.model_copy(update={"base_url": _validate_url(url, "OPENAI_BASE_URL")})
        return settings

    def _build_route(self) -> RequestRouting:
        return RequestRouting(self.dry_run, self.batch_out, self.batch_in)


def _drop_empty_values(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value not in (None, "")}


def _validate_url(url: str, source: str) -> str:
    try:
        return validate_base_url(url)
    except ValueError as error:
        raise MastError(f"{source}: {error}") from error


def _read_api_key(settings: JudgeSettings) -> str | None:
    azure = ["AZURE_OPENAI_API_KEY"] if LLMEndpoint.from_base_url(settings.base_url).is_azure else []
    for name in ("MAST_JUDGE_API_KEY", *azure, "OPENAI_API_KEY"):
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise MastError(
                    f"{name} contains non-ASCII or non-printable characters", "Copy the key again."
                )
            return key
    return None


def add_judge_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the judge's options to a click `command`, which receives them as `judge_flags`."""

    @functools.wraps(command)
    def invoke_command(*arguments: Any, **options: Any) -> Any:
        flags = JudgeFlags(**{field.name: options.pop(field.name) for field in fields(JudgeFlags)})
        return command(*arguments, judge_flags=flags, **options)

    decorated: Callable[..., Any] = invoke_command
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
