"""Confidence intervals that hold their level on few inputs too.

The distributions come from `scipy.special`, which imports in a fraction of the time of `scipy.stats`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr, betainc, betaincinv, stdtrit
from torch import Tensor

FEWEST_VALUES = 10  # for an interval of a mean; fewer say too little about the spread
# How far an unseen value may lie beyond those seen, in their ranges, times the square root of their number.
# With much less, lognormal and chi-squared samples of ten values miss a level of 98.75%.
UNSEEN_REACH = 5
QUANTILES = 256  # over which the share of discordant pairs is averaged
NONE_SEEN = 1e-9  # a count of zero as the parameter of a beta distribution, which must be positive


class Interval(NamedTuple):
    """An estimate and the ends of its confidence interval."""

    value: float
    low: float
    high: float


def share_interval(hits: float, trials: int) -> Interval:
    """Estimate a share, with its exact (Clopper-Pearson) 95% interval.

    Examples
    --------
    >>> [round(end, 3) for end in share_interval(10, 10)]
    [1.0, 0.692, 1.0]
    """
    return Interval(hits / trials, *map(float, share_bounds(hits, trials)))


def share_bounds(hits: Any, trials: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of `share_interval`, for numbers or for arrays of them."""
    low = np.where(hits > 0, betaincinv(hits, trials - hits + 1, 0.025), 0)
    high = np.where(hits < trials, betaincinv(hits + 1, trials - hits, 0.975), 1)
    return low, high


def median_interval(values: np.ndarray) -> Interval:
    """Estimate a median, with a 95% interval between two of the values. Under six values it is unbounded."""
    n = len(values)
    beyond = int((bdtr(np.arange(n), n, 0.5) <= 0.025).sum())
    ordered = np.concatenate([[-math.inf], np.sort(values), [math.inf]])
    return Interval(float(np.median(values)), float(ordered[beyond]), float(ordered[-1 - beyond]))


def mean_interval(values: Tensor, level: float) -> Interval:
    """Estimate a mean, with Student's t interval widened for skew. Under ten values it is unbounded.

    A small sample from a skewed distribution often lacks the long tail, and then both the t interval and
    the bootstrap are too narrow. So each end is computed with one more value, beyond the most extreme one
    on that side. The effect fades as the sample grows.
    """
    sample = values.cpu().double().numpy()
    if len(sample) < FEWEST_VALUES:
        return Interval(float(sample.mean()), -math.inf, math.inf)
    return Interval(float(sample.mean()), -_upper_mean(-sample, level), _upper_mean(sample, level))


def _upper_mean(sample: np.ndarray, level: float) -> float:
    unseen = sample.max() + np.ptp(sample) * UNSEEN_REACH / math.sqrt(len(sample))
    extended = np.append(sample, unseen)
    standard_error = extended.std(ddof=1) / math.sqrt(len(extended))
    return float(extended.mean() + stdtrit(len(sample), (1 + level) / 2) * standard_error)


def gain_interval(before: Tensor, after: Tensor, level: float) -> Interval:
    """Estimate the gain in a share between two masks over the same inputs, with its interval.

    This is Clopper and Pearson's construction for three outcomes: won, lost and unchanged. It excludes 0
    exactly when McNemar's exact test is significant, and holds its level however rarely the masks differ.
    """
    won = int((after & ~before).sum())
    lost = int((before & ~after).sum())
    same = len(before) - won - lost
    low = -_upper_gain(lost, won, same, level)
    return Interval((won - lost) / len(before), low, _upper_gain(won, lost, same, level))


def _upper_gain(won: int, lost: int, same: int, level: float) -> float:
    """Return the upper quantile of p_won - p_lost, where p is Dirichlet(won + 1, lost, same).

    That difference is d (2 w - 1), where the share d of discordant pairs and the share w of wins among them
    are independent beta variables.
    """
    from scipy.optimize import brentq  # slow to import, and only a comparison needs it

    if not lost and not same:
        return 1.0
    quantiles = (np.arange(QUANTILES) + 0.5) / QUANTILES
    discordant = betaincinv(won + 1 + lost, max(same, NONE_SEEN), quantiles if lost else (1 + level) / 2)
    if not lost:
        return float(discordant)

    def excess(gain: float) -> float:
        below = betainc(won + 1, lost, np.clip((1 + gain / discordant) / 2, 0, 1))
        return below.mean() - (1 + level) / 2

    return float(brentq(excess, -1, 1))
