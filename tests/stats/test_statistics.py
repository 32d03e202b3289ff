from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mast_ci.stats.exact_test import (
    Stratum,
    compute_consecutive_failure_probability,
    compute_exact_p_value,
    count_required_consecutive_failures,
)
from mast_ci.stats.power import compute_detectable_drop, compute_difference_interval
from mast_ci.stats.proportions import compute_pass_k, compute_wilson_interval
from mast_ci.stats.significance import AlphaAllocation
from mast_ci.stats.student_t import compute_t_tail
from tests.support.gating import DEFAULT_POLICY, make_results, run_gate


def generate_counts(max_runs):
    return st.integers(1, max_runs).flatmap(lambda runs: st.tuples(st.integers(0, runs), st.just(runs)))


def generate_strata(max_runs):
    return st.builds(
        lambda before, after: Stratum(*before, *after), generate_counts(max_runs), generate_counts(max_runs)
    )


def compute_scipy_p_value(table):
    distributions = [stats.hypergeom.pmf(range(n + 1), b + n, x + y, n) for x, b, y, n in table]
    return reduce(np.convolve, distributions)[sum(stratum.hits_after for stratum in table) :].sum()


@given(generate_strata(400))
def test_single_stratum_matches_fisher_exact_test(stratum):
    x, b, y, n = stratum
    expected = stats.fisher_exact([[y, n - y], [x, b - x]], alternative="greater").pvalue
    assert compute_exact_p_value([stratum]) == pytest.approx(expected, rel=1e-8, abs=1e-24)


@given(st.lists(generate_strata(6), min_size=1, max_size=12), st.integers(1, 5))
def test_multiple_strata_match_scipy(table, copies):
    assert compute_exact_p_value(table * copies) == pytest.approx(
        compute_scipy_p_value(table * copies), rel=1e-8, abs=1e-24
    )


def test_large_suite_matches_sign_test():
    table = [Stratum(0, 1, 1, 1)] * 1600 + [Stratum(1, 1, 0, 1)] * 1400
    assert compute_exact_p_value(table) == pytest.approx(stats.binom.sf(1599, 3000, 0.5), rel=1e-8)


def test_reported_p_value_tests_failure_counts():
    decision = run_gate(
        make_results(a="ffp", b="fpp", c="fff"), DEFAULT_POLICY, make_results(a="ppp", b="pf", c="fppp")
    )
    table = [Stratum(0, 3, 2, 3), Stratum(1, 2, 1, 3), Stratum(1, 4, 3, 3)]
    assert decision.comparison.p_value == pytest.approx(compute_scipy_p_value(table))


@given(generate_counts(500))
def test_wilson_interval_matches_scipy(count):
    expected = stats.binomtest(*count).proportion_ci(method="wilson")
    assert compute_wilson_interval(*count) == pytest.approx(tuple(expected))


def test_pass_k_is_limited_by_smallest_trial_count():
    assert compute_pass_k([(3, 3), (2, 4)]) == pytest.approx({1: 0.75, 2: (1 + 1 / 6) / 2, 3: 0.5})


@pytest.mark.parametrize("trials", [2, 3, 5, 12, 40])
def test_consecutive_failure_threshold_bounds_false_alarm_rate(trials):
    rates = np.linspace(0, 1, 4001)
    alarms = sum(
        stats.binom.pmf(passes, trials, rates)
        * (1 - rates) ** count_required_consecutive_failures(passes, trials, 0.001)
        for passes in range(trials - trials // 4, trials + 1)
    )
    assert 0.0002 < alarms.max() <= 0.001
    assert compute_consecutive_failure_probability(trials, trials, 9) == pytest.approx(
        (rates**trials * (1 - rates) ** 9).max(), 1e-4
    )


@pytest.mark.parametrize("new_count", [0, 3])
@pytest.mark.parametrize("cost_count", [0, 2])
@pytest.mark.parametrize("is_isolated", [True, False])
def test_allocated_alphas_sum_to_false_alarm_rate(new_count, cost_count, is_isolated):
    def sum_history_alphas(alphas):
        scenario_total = 20 * (alphas.get_scenario_alpha(False) + 4 * alphas.get_scenario_alpha(True))
        return alphas.pass_rate_alpha + 4 * alphas.fatal_mode_alpha + scenario_total

    alphas = AlphaAllocation(0.05, 4, 20, new_count, cost_count)
    shared = 3 * alphas.new_scenario_alpha * bool(new_count) + alphas.cost_alpha * cost_count
    shared += alphas.lost_evidence_alpha
    paired_alpha, history_alphas = alphas.split_with_control(is_isolated)
    assert shared + sum_history_alphas(alphas) == pytest.approx(0.05)
    assert shared + paired_alpha + sum_history_alphas(history_alphas) == pytest.approx(0.05)


def test_difference_interval_covers_true_difference():
    rng, rates = np.random.default_rng(1), np.linspace(0.3, 1, 30)
    draws = [zip(rng.binomial(3, rates), rng.binomial(3, rates - 0.1), strict=True) for _ in range(400)]
    intervals = [
        compute_difference_interval(Stratum(int(x), 3, int(y), 3) for x, y in draw) for draw in draws
    ]
    assert 0.93 <= np.mean([low <= -0.1 <= high for low, high in intervals]) < 1


def test_detectable_drop_decreases_with_suite_size():
    drops = [compute_detectable_drop([Stratum(3, 3, 3, 3)] * size, 0.03) for size in (20, 200)]
    assert drops[0] > 5 * drops[1] > 0
    assert compute_detectable_drop([Stratum(1, 1, 1, 1)] * 2, 0.03) is None


@given(st.floats(-50, 50), st.floats(1, 1e5))
def test_t_tail_matches_scipy(t_statistic, degrees_of_freedom):
    expected = stats.t.sf(t_statistic, degrees_of_freedom)
    assert compute_t_tail(t_statistic, degrees_of_freedom) == pytest.approx(expected, rel=1e-5, abs=1e-30)
