"""The interface of all checks, and the rules that combine their results into a verdict."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from mast_ci.config.policy import Policy
from mast_ci.gate.notices import create_warning
from mast_ci.results.decision import CheckResult, Notice, Verdict


class GateCheck(Protocol):
    """A decision procedure of the gate. It performs no I/O."""

    def evaluate(self) -> Iterator[CheckResult]:
        """Yield one result for each check id that applies to the runs."""
        ...


def compute_verdict(checks: Iterable[CheckResult]) -> Verdict:
    statuses = {check.status for check in checks}
    return "fail" if "violated" in statuses else "undecided" if "undecided" in statuses else "pass"


def is_blocking(check: CheckResult, policy: Policy) -> bool:
    """Return whether `check` blocks the merge under `policy.advisory` and `policy.on_undecided`."""
    if policy.advisory:
        return False
    return check.status == "violated" or (check.status == "undecided" and policy.on_undecided == "block")


def get_non_blocking_warnings(verdict: Verdict, policy: Policy) -> Iterator[Notice]:
    """Warn when `policy` turns a `verdict` other than pass into exit code 0."""
    if verdict != "pass" and policy.advisory:
        yield create_warning("The policy is advisory, so nothing is blocked.")
    elif verdict == "undecided" and policy.on_undecided == "warn":
        yield create_warning(
            "This is not a pass: a violation cannot be ruled out, and `on_undecided: warn` does not block."
        )
