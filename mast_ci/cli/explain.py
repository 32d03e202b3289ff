"""`mast-ci explain`: prints a failure mode's definition, its fix, and the evaluators that detect it."""

import re
import textwrap
from difflib import get_close_matches

import click

from mast_ci.errors import MastError, suggest_name
from mast_ci.evaluators.mode_coverage import get_mode_coverage
from mast_ci.evaluators.rules.registry import RULES as TRACE_RULES
from mast_ci.spec.rules.registry import RULES as SPEC_RULES
from mast_ci.taxonomy import CATEGORIES, MODES, Category, Mode, parse_mode_or_category

_WIDTH = 100
_MARGIN = 11
_RULES = {
    **{rule.id: (rule.mode, f"A rule for traces: {rule.summary}") for rule in TRACE_RULES},
    **{rule.id: (rule.mode, f"A rule for definitions: {rule.summary}.") for rule in SPEC_RULES.values()},
}
_MODE_CHECK_PREFIX = re.compile(r"(?i)^(?:without_baseline\.)?(?:limits\.|regression\.fatal\.|spec\.)")
_POLICY_CHECK_ID = re.compile(r"(?i)(?:regression|without_baseline|runs)\.|(?:min|max|must)_|baseline$")


@click.command()
@click.argument("words", metavar="[MODE]", nargs=-1)
def command(words: tuple[str, ...]) -> None:
    """Say what a failure mode is and how to fix it.

    MODE is an id (FM-3.3), a name (step repetition), a category (FC1), or a rule that a finding names
    (unbounded-loop). Without it, all modes are listed.
    """
    if not words:
        click.echo("\n\n".join(map(_format_category, CATEGORIES.values())))
        click.echo("\nFor one mode, run: mast-ci explain FM-3.3")
        return
    query = _MODE_CHECK_PREFIX.sub("", " ".join(words))
    if rule := _RULES.get(query.lower()):
        click.echo(f"{click.style(query.lower(), bold=True)}\n{textwrap.fill(rule[1], _WIDTH)}\n")
        query = rule[0]
    name = _parse_query(query)
    if name in CATEGORIES:
        click.echo(_format_category(CATEGORIES[name]))
    elif name in MODES:
        click.echo(_format_mode(MODES[name]))
    else:
        raise MastError(f"'{name}' is a project's own mode", "Its definition is under `judge` in mast.yml.")


def _parse_query(query: str) -> str:
    if _POLICY_CHECK_ID.match(query):
        remedy = (
            "junit.xml has its figures; docs/policy.md, docs/regressions.md and docs/statistics.md define it."
        )
        raise MastError(f"'{query}' names a rule of the policy, not a failure mode", remedy)
    try:
        return parse_mode_or_category(query)
    except ValueError as error:
        if get_close_matches(query.lower(), _RULES, cutoff=0.85):
            raise MastError(f"'{query}' is not a rule id", suggest_name(query, _RULES)) from error
        raise MastError(str(error)) from error


def _format_category(category: Category) -> str:
    title = click.style(f"{category.id} {category.name}", bold=True)
    lines = [title, f"{category.share:.0%} of failures in the MAST study. Fix these {category.when_to_fix}."]
    for mode in MODES.values():
        if mode.category == category.id:
            coverage = get_mode_coverage(mode.id)
            evaluators = ["rule"] * bool(coverage.rules) + ["contract"] * bool(coverage.contracts) + ["model"]
            lines.append(f"  {mode.id}  {mode.name:<35}{', '.join(evaluators)}")
    return "\n".join(lines)


def _format_mode(mode: Mode) -> str:
    coverage = get_mode_coverage(mode.id)
    model = "Reads for this mode when one is named, with --model or under `judge` in mast.yml."
    return "\n".join(
        [
            click.style(f"{mode.id} {mode.name}", bold=True),
            f"{mode.category} {CATEGORIES[mode.category].name}",
            "",
            _format_entry("It is", mode.definition),
            _format_entry("It is not", mode.border),
            _format_entry("Example", mode.example),
            _format_entry("Fix", mode.fix),
            "",
            click.style("Caught by", bold=True),
            *(_format_entry("Rule", f"{name}: {summary}") for name, summary in coverage.rules.items()),
            *(
                _format_entry("Contract", f"{key}: {description}")
                for key, description in coverage.contracts.items()
            ),
            _format_entry(
                "Model", model if coverage.is_detectable_offline else f"{model} Nothing else catches it."
            ),
        ]
    )


def _format_entry(label: str, text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=label.ljust(_MARGIN), subsequent_indent=" " * _MARGIN)
