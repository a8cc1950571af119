import math

import numpy as np
import pytest
import torch
from scipy import stats

from advgeom.report.intervals import gain_interval, mean_interval, median_interval, share_interval

LEVEL = 1 - 0.05 / 4  # of each of a comparison's four ratios


def masks(won, lost, n):
    rows = torch.arange(n)
    return (rows >= won), (rows < won) | (rows >= won + lost)


@pytest.mark.parametrize("hits", [0, 3, 10])
def test_a_shares_interval_is_the_exact_one(hits):
    assert share_interval(hits, 10)[1:] == pytest.approx(tuple(stats.binomtest(hits, 10).proportion_ci()))


@pytest.mark.parametrize("n", [10, 15, 60])
@pytest.mark.parametrize("distribution", [stats.norm(), stats.expon(), stats.lognorm(1), stats.chi2(1)])
def test_a_means_interval_holds_its_level_on_few_skewed_values(distribution, n):
    samples = torch.from_numpy(distribution.rvs((1000, n), random_state=0))
    mean = distribution.mean()
    misses = sum(not low <= mean <= high for _, low, high in (mean_interval(row, LEVEL) for row in samples))
    assert misses <= stats.binom.ppf(0.99, len(samples), 1 - LEVEL)


def test_a_means_interval_nears_the_usual_one_on_many_values():
    values = torch.randn(2000, dtype=torch.float64)
    _, low, high = mean_interval(values, 0.95)
    assert 1 < (high - low) / (2 * 1.96 * float(values.std()) / 2000**0.5) < 1.1
    assert mean_interval(values[:9], 0.95)[1:] == (-math.inf, math.inf)


@pytest.mark.parametrize(
    ("n", "wins", "losses"), [(10, 0, 0.1), (15, 0.02, 0.2), (15, 0.3, 0.3), (500, 0, 0.004)]
)
def test_a_gains_interval_holds_its_level_on_rare_differences(n, wins, losses):
    draws = np.random.default_rng(0).multinomial(n, [wins, losses, 1 - wins - losses], 2000)
    outcomes, counts = np.unique(draws, axis=0, return_counts=True)
    intervals = [gain_interval(*masks(won, lost, n), 0.95) for won, lost, _ in outcomes]
    assert counts @ [low <= wins - losses <= high for _, low, high in intervals] >= 0.95 * len(draws)


@pytest.mark.parametrize(("won", "lost"), [(0, 5), (0, 6), (2, 9), (2, 10), (10, 2), (0, 12), (12, 0)])
def test_a_gains_interval_excludes_zero_when_mcnemars_test_is_significant(won, lost):
    value, low, high = gain_interval(*masks(won, lost, 12), 0.95)
    assert value == (won - lost) / 12 and low <= value <= high
    assert (low > 0 or high < 0) == (stats.binomtest(won, won + lost).pvalue < 0.05)


@pytest.mark.parametrize("n", [6, 9, 32])
def test_a_medians_interval_is_the_narrowest_that_holds_its_level(n):
    _, low, high = median_interval(np.arange(n)[::-1])
    assert low + high == n - 1
    assert stats.binom.cdf(low, n, 0.5) <= 0.025 < stats.binom.cdf(low + 1, n, 0.5)
    assert median_interval(np.arange(5)) == (2, -math.inf, math.inf)
