"""E-values for anytime-valid tests, and the allocation of the false-alarm rate among the gate's tests.

The e-value is a nonnegative supermartingale under the null hypothesis. By Ville's inequality, the probability
that it ever reaches 1/alpha is at most alpha, under any sampling and stopping rule.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import exp, log

_BET_FRACTIONS = (0.35, 0.5, 0.7, 0.95)
"""The components of the mixture. Small fractions have more power for small effects."""
_MAX_EXPONENT = 600
_NEW_SCENARIO_SHARE = 0.3
_COST_SHARE = 0.2


@lru_cache(maxsize=4096)
def compute_e_value(successes: int, failures: int) -> float:
    """Return the e-value against the null hypothesis that a success is no more likely than a failure.

    In a paired test, `successes` counts the candidate-only failures and `failures` the control-only ones.
    """
    log_values = (successes * log(1 + fraction) + failures * log(1 - fraction) for fraction in _BET_FRACTIONS)
    return sum(exp(min(value, _MAX_EXPONENT)) for value in log_values) / len(_BET_FRACTIONS)


@dataclass(frozen=True)
class AlphaAllocation:
    """A Bonferroni split of `false_alarm` among all tests of one job.

    New scenarios and cost limits get a share only if the job has them, which no run can influence. The rest
    goes either to the tests with a control or to those without one.
    """

    false_alarm: float
    fatal_mode_count: int
    scenario_count: int
    new_scenario_count: int = 0
    cost_limit_count: int = 0

    @property
    def new_scenario_alpha(self) -> float:
        """The level of each of three tests: all trials bad, the pooled pass rate, and the pooled modes."""
        return self.false_alarm * _NEW_SCENARIO_SHARE / 3

    @property
    def cost_alpha(self) -> float:
        return self.false_alarm * _COST_SHARE / max(1, self.cost_limit_count)

    @property
    def lost_evidence_alpha(self) -> float:
        return self._remaining_alpha / 20

    @property
    def pass_rate_alpha(self) -> float:
        return self._remaining_alpha * 12 / 20

    @property
    def fatal_mode_alpha(self) -> float:
        return self._remaining_alpha * 3 / 20 / max(1, self.fatal_mode_count)

    def get_scenario_alpha(self, by_mode: bool) -> float:
        """Return one scenario's alpha. A tenth goes to outcomes, and a tenth to modes."""
        test_count = max(1, self.scenario_count) * (max(1, self.fatal_mode_count) if by_mode else 1)
        return self._remaining_alpha / 10 / test_count

    def split_with_control(self, is_isolated: bool) -> tuple[float, AlphaAllocation]:
        """Return the alpha of the paired test, and the allocation of the tests against history.

        A control that is not isolated depends more on history.
        """
        history_share = 0.2 if is_isolated else 0.5
        history = replace(self, false_alarm=self.false_alarm * history_share)
        return (1 - history_share) * (self._remaining_alpha - self.lost_evidence_alpha), history

    @property
    def _remaining_alpha(self) -> float:
        reserved = _NEW_SCENARIO_SHARE * bool(self.new_scenario_count) + _COST_SHARE * bool(
            self.cost_limit_count
        )
        return self.false_alarm * (1 - reserved)
