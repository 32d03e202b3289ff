"""The cost of the candidate's runs, compared with the base's."""

from typing import Literal

from mast_ci.results.record import Record

CostUnit = Literal["tokens", "usd", "seconds"]


class CostChange(Record):
    """The mean cost of one run. A reused response counts as if the provider had generated it."""

    unit: CostUnit
    after: float | None = None
    """The candidate's mean, or None if it is unknown."""
    before: float | None = None
    """The base's mean. If it is set, both means cover only the scenarios that both sides ran."""


class CostSummary(Record):
    per_run: list[CostChange] = []
    """Tokens, usd and seconds, in that order. The usd entry is omitted if there are no tokens."""
    model_calls: int = 0
    """The number of model calls in the first pass."""
    reused_calls: int = 0
    """The number of those calls that were served from the baseline's recordings."""
    reused_tokens: int = 0
