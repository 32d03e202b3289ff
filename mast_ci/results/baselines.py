"""The baseline: stored results that the candidate is compared with, and their origin."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mast_ci.parsing.field_types import Version
from mast_ci.results.job_results import Results
from mast_ci.results.record import Record

ORIGIN_FILE = "origin.json"
HISTORY_DIRECTORY = "earlier"
"""The directory of a fetched baseline that has one subdirectory for each older result."""
REGRADED_FILE_TEMPLATE = "baseline-{}.json"
"""The filename of a regraded baseline, formatted with the fingerprint of the original."""


class BaselineOrigin(Record):
    """Metadata of a fetched baseline, which distinguishes a failed fetch from an absent baseline."""

    version: Version
    status: Literal["found", "none", "unavailable"]
    description: str
    """The commit of the results, or the reason that they are absent or unavailable."""


@dataclass(frozen=True)
class Baseline:
    results: list[Results] = field(default_factory=list)
    """The results to pool. Empty if there is no baseline."""
    description: str = ""
    is_unavailable: bool = False
    """True if a baseline may exist but could not be fetched."""
    directories: list[Path] = field(default_factory=list)
    """The directory of each item in `results`."""
    regraded_results: dict[str, Results] = field(default_factory=dict)
    """The regraded items of `results`, keyed by the filename that `merge` and `gate` read."""
