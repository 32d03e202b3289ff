"""Writes docs/failure-modes.md from the taxonomy, the rules and the contracts."""

from collections.abc import Iterable
from pathlib import Path

from mast_ci.evaluators.mode_coverage import get_mode_coverage
from mast_ci.taxonomy import CATEGORIES, MODES, Mode

PAGE_PATH = Path(__file__).parents[1] / "docs" / "failure-modes.md"

INTRODUCTION = """\
<!-- Written by scripts/write_failure_modes.py. Change the code, then run it. -->
# Failure modes

mast-ci classifies failures by the {total} modes of MAST. The names and shares are from Cemri et al., "Why Do
Multi-Agent LLM Systems Fail?" (arXiv:2503.13657, v3). `mast-ci explain FM-3.3` prints an entry.

## What catches what

{offline} of the {total} modes can be caught with no key, either by the built-in [rules](rules.md) or by a
[contract](contracts.md) that you write. Each of these catches only some forms of its mode. The
[LLM judge](model-judge.md) looks for every mode.

| Mode | Share of the study's failures | Rules | Contract keys |
|---|--:|---|---|"""


def get_anchor(mode: Mode) -> str:
    return mode.id.lower().replace(".", "")


def format_code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def format_table_row(mode: Mode) -> str:
    coverage = get_mode_coverage(mode.id)
    link = f"[{mode.id} {mode.name}](#{get_anchor(mode)})"
    rules, contracts = format_code_list(coverage.rules), format_code_list(coverage.contracts)
    return f"| {link} | {100 * (mode.share or 0):g}% | {rules} | {contracts} |"


def format_entry(mode: Mode) -> list[str]:
    coverage = get_mode_coverage(mode.id)
    return [
        f"\n### {mode.id}\n",
        f"**{mode.name}.** {mode.definition} {mode.border}\n",
        f"- **Example:** {mode.example}",
        f"- **Fix:** {mode.fix}",
        *(f"- **Rule** `{name}`: {summary}" for name, summary in coverage.rules.items()),
    ]


def render_page() -> str:
    offline_count = sum(get_mode_coverage(mode).is_detectable_offline for mode in MODES)
    lines = [
        INTRODUCTION.format(total=len(MODES), offline=offline_count),
        *map(format_table_row, MODES.values()),
    ]
    for category in CATEGORIES.values():
        lines.append(f"\n## {category.id} {category.name}\n")
        lines.append(f"These were {category.share:.0%} of the failures. Fix them {category.when_to_fix}.")
        lines += [
            line for mode in MODES.values() if mode.category == category.id for line in format_entry(mode)
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
