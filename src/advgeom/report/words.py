"""Numbers and names as a reader sees them."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context

from torch import Tensor

from advgeom.report.intervals import Interval

NORMS = {"l0": "L0", "l1": "L1", "l2": "L2", "linf": "L∞"}
TITLES = {
    **NORMS,
    **{f"minimal_{name}": f"Minimal {title}" for name, title in NORMS.items()},
    "pixel": "Greedy pixel",
    "ead": "Elastic net",
    "cw": "Carlini-Wagner",
    "pgd": "PGD sweep",
    "confident": "Confident L2",
    "budget": "Within the budget",
    "spatial": "Rotation and shift",
    "uniform": "Uniform noise",
    "pixels": "Shuffled inputs",
}


def title(name: str) -> str:
    """Return the title of an attack or a kind of rubbish, or any other name as it is."""
    return TITLES.get(name, name)


def shape(batch: Tensor) -> str:
    """Write the shape of one input of a batch."""
    return " \N{MULTIPLICATION SIGN} ".join(map(str, batch.shape[1:]))


def meaning(norm: str, image: bool) -> str:
    """Say what a norm measures, in a few words."""
    unit = "pixel" if image else "feature"
    return {
        "l0": f"{unit}s changed",
        "l1": "sum of all changes",
        "l2": "Euclidean length of the change",
        "linf": f"largest change to any {unit}",
    }[norm]


def percent(share: float) -> str:
    """Write a share with one decimal, and as 0% or 100% only if it is exactly that."""
    if math.isnan(share):
        return "n/a"
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def interval(share: Interval) -> str:
    """Write the 95% confidence interval of a share."""
    return f"95% interval {percent(share.low)} to {percent(share.high)}"


def estimate(share: Interval) -> str:
    """Write a share with its 95% confidence interval."""
    return f"{percent(share.value)} ({interval(share)})"


def size(value: float) -> str:
    """Write a number with three significant digits."""
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else "∞"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def size_below(value: float) -> str:
    """Write a proven lower bound as `size` does, but rounded down, so that what is written is proven too."""
    return size(float(Context(prec=3, rounding=ROUND_FLOOR).create_decimal_from_float(value)))


def exactly(value: float) -> str:
    """Write a number so that it reads back the same: as k/255 if it is that, as budgets for images are."""
    decimal = repr(float(value)).removesuffix(".0")
    if not math.isfinite(value):
        return decimal
    fraction = f"{round(value * 255)}/255"
    return fraction if round(value * 255) / 255 == value and len(fraction) < len(decimal) else decimal


def decimals(value: float) -> str:
    """Write three decimal places, so that a curvature which is only rounding reads as zero."""
    return f"{value:z.3f}" if math.isfinite(value) else "n/a"


def count(n: float, thing: str) -> str:
    """Write a number of things, in the plural unless it is one."""
    return f"{size(n)} {thing}{'s' * (n != 1)}"


def duration(seconds: float) -> str:
    """Write a time to two digits or so, in seconds, minutes or hours."""
    if seconds < 120:
        return f"{math.ceil(seconds)} s"
    value, unit = (seconds / 60, "min") if seconds < 7200 else (seconds / 3600, "h")
    return f"{value:.2g} {unit}" if value < 10 else f"{value:,.0f} {unit}"


def short(name: str, most: int = 20) -> str:
    """Make a user's name fit a figure. It becomes printable, and is cut in the middle as both ends matter."""
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-(most // 2) :]}"


def listing(items: Sequence[str]) -> str:
    """Join items as in "a, b and c"."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)
