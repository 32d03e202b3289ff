"""Number, list and text formatting shared by the gate's messages and the reports."""

from collections import Counter
from collections.abc import Iterable, Sequence

MAX_LISTED_ITEMS = 3


def truncate(text: str, max_length: int, *, keep_end: bool = False, whole_words: bool = False) -> str:
    """Shorten `text` to at most `max_length` characters, including the ellipsis that marks the omission.

    `keep_end` omits the middle instead of the end. `whole_words` omits the end from a space onward, for text
    that is redacted later: part of a secret would escape redaction.
    """
    if len(text) <= max_length:
        return text
    if whole_words:
        return text[: max_length - 1].rpartition(" ")[0] + " …"
    tail_length = (max_length - 1) // 2 if keep_end else 0
    return f"{text[: max_length - 1 - tail_length]}…{text[len(text) - tail_length :]}"


def truncate_line(text: str, max_length: int) -> str:
    """Collapse the whitespace of `text` into single spaces and truncate it to `max_length`."""
    return truncate(" ".join(text.split()), max_length)


def format_percent(proportion: float) -> str:
    """Format `proportion` with the fewest decimals that avoid rounding to 0% or 100%."""
    decimals = next((digits for digits in range(1, 8) if 0 < round(100 * proportion, digits) < 100), 0)
    return f"{round(100 * proportion, decimals):.10g}%"


def format_whole_percent(proportion: float) -> str:
    """Format an estimated `proportion` without decimals, using `<1%` and `>99%` near the bounds."""
    if 0 < proportion < 1 and round(100 * proportion) in (0, 100):
        return "<1%" if proportion < 0.5 else ">99%"
    return f"{proportion:.0%}"


def format_amount(value: float | None, unit: str) -> str:
    """Format `value` in `unit` (tokens, usd or seconds), with enough decimals not to round to zero."""
    if value is None:
        return "unknown"
    if unit == "tokens":
        return f"{value:,.0f}"
    min_decimals = 2 if unit == "usd" else 1
    decimals = next((digits for digits in range(min_decimals, 9) if value * 10**digits >= 10), 2)
    return f"${value:,.{decimals}f}" if unit == "usd" else f"{value:,.{min(decimals, 3)}f} s"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_fraction(count: int, total: int, noun: str = "run") -> str:
    """Format `count` out of `total`, such as `2 of 3 runs`."""
    return f"{count:,} of {format_count(total, noun)}"


def format_p_value(p_value: float) -> str:
    return "p < 0.0001" if p_value < 0.0001 else f"p = {p_value:.2g}"


def join_truncated(names: Sequence[str], limit: int) -> str:
    """Join the first `limit` of `names` with commas and append the count of the remainder."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def join_with_and(items: Iterable[str], limit: int = MAX_LISTED_ITEMS) -> str:
    """Join `items` as `a, b and c`, or as `join_truncated` does if there are more than `limit`."""
    names = list(items)
    if 1 < len(names) <= limit:
        return f"{', '.join(names[:-1])} and {names[-1]}"
    return join_truncated(names, limit)


def format_scenario_label(scenario: str, variant: str | None) -> str:
    return scenario if variant is None else f"{scenario} ({variant})"


def format_names(names: Iterable[str]) -> str:
    """Join `names` for use in a sentence, each truncated and enclosed in backticks."""
    return join_with_and(f"`{truncate_line(name, 60)}`" for name in names)


def summarize_causes(problems: Iterable[str | None]) -> str:
    """Join the most frequent distinct `problems`, with their counts if there is more than one."""
    counts = Counter(
        truncate_line(problem or "no cause was recorded", 400).rstrip(".") for problem in problems
    )
    if len(counts) == 1:
        return next(iter(counts))
    parts = [f"{cause} ({count:,}×)" for cause, count in counts.most_common(MAX_LISTED_ITEMS)]
    if len(counts) > MAX_LISTED_ITEMS:
        parts.append(format_count(len(counts) - MAX_LISTED_ITEMS, "other cause"))
    return "; ".join(parts)
