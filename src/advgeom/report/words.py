"""Numbers and names as a reader sees them."""

import math
from collections.abc import Sequence

from scipy.special import betaincinv
from torch import Tensor

NORMS = {"l0": "L0", "l1": "L1", "l2": "L2", "linf": "L∞"}
TITLES = {
    **NORMS,
    **{f"minimal_{name}": f"Minimal {title}" for name, title in NORMS.items()},
    "pixel": "Greedy pixel",
    "ead": "Elastic net",
    "cw": "Carlini-Wagner",
    "pgd": "PGD sweep",
    "confident": "Confident L2",
    "uniform": "Uniform noise",
    "pixels": "Shuffled training data",
}


def title(name: str) -> str:
    """Of an attack or a kind of rubbish."""
    return TITLES.get(name, name)


def shape(batch: Tensor) -> str:
    """Of one input."""
    return " \N{MULTIPLICATION SIGN} ".join(map(str, batch.shape[1:]))


def meaning(norm: str, image: bool) -> str:
    """What a norm measures, in a few words."""
    unit = "pixel" if image else "feature"
    return {
        "l0": f"{unit}s changed",
        "l1": "sum of all changes",
        "l2": "Euclidean length of the change",
        "linf": f"largest change to any {unit}",
    }[norm]


def percent(share: float) -> str:
    """With one decimal, which never rounds to 0% or 100% unless it is exactly that."""
    if math.isnan(share):
        return "n/a"
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def interval(hits: int, n: int) -> str:
    """The exact (Clopper-Pearson) 95% confidence interval of a share."""
    low = betaincinv(hits, n - hits + 1, 0.025) if hits else 0
    high = betaincinv(hits + 1, n - hits, 0.975) if hits < n else 1
    return f"95% interval {percent(low)} to {percent(high)}"


def size(value: float) -> str:
    """Three significant digits."""
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else "∞"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def decimals(value: float) -> str:
    """Three places, so that a curvature which is only rounding reads as zero."""
    return f"{value:z.3f}" if math.isfinite(value) else "n/a"


def count(n: float, thing: str) -> str:
    return f"{size(n)} {thing}{'s' * (n != 1)}"


def short(name: str, most: int = 20) -> str:
    """A user's name that fits a figure: printable, and cut in the middle, as both ends matter."""
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-(most // 2) :]}"


def listing(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)
