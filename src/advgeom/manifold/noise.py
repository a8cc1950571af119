"""The noise control: a random perturbation that is as large as an example's, and obeys the same rules."""

import math

import torch
from torch import Generator, Tensor

from advgeom.threat import ThreatModel
from advgeom.threat.discrete import DiscreteColumns


def scramble(clean: Tensor, examples: Tensor, threat: ThreatModel, generator: Generator) -> Tensor:
    """Add to `clean` its perturbation, shuffled among the pixels that may change and with random signs.

    That preserves all four norms, in the threat model's units. A sign is turned where the value would leave
    its limits or the range that the inputs and examples span, and only a step that fits in neither direction
    is cut short. Whole numbers are shuffled among themselves and rounded, and as many categories change as
    in the example.
    """
    start, end = threat.flatten(clean), threat.flatten(examples)
    perturbation = threat.perturbation(start, end)
    low, high = threat.limits(start)
    free = ((low < high) & ~start.isnan()).expand_as(start)
    columns = threat.columns
    kinds = [free]
    if columns is not None:
        kinds = [free & ~columns.whole, free & columns.whole & ~columns.codes & (columns.group < 0)]
    size = torch.stack(
        [_shuffled(perturbation.abs(), kind, threat.channels, generator) for kind in kinds]
    ).sum(0)

    span = torch.cat([start, end])
    least, most = span.nan_to_num(math.inf).min(), span.nan_to_num(-math.inf).max()
    up = size.minimum(threat.perturbation(start, high.minimum(most).expand_as(start)))
    down = size.minimum(threat.perturbation(low.maximum(least).expand_as(start), start))
    heads = torch.rand(start.shape, generator=generator) < 0.5
    noisy = threat.nearest_valid(start, up.where((up > down) | ((up == down) & heads), -down))
    if columns is not None:
        noisy = _other_codes(
            noisy, _shuffled(perturbation != 0, free & columns.codes, 1, generator), low, high, generator
        )
        noisy = _other_groups(noisy, perturbation != 0, free, columns, generator)
        noisy = threat.nearest_valid(start, threat.perturbation(start, noisy))
    return threat.unflatten(noisy).to(clean.dtype)


def _shuffled(values: Tensor, allowed: Tensor, channels: int, generator: Generator) -> Tensor:
    """Shuffle each flat row's allowed pixels among themselves, and set the others to zero."""
    pixels = (values * allowed).view(len(values), channels, -1)
    barred = ~allowed.reshape(pixels.shape).any(1, keepdim=True)
    sources = barred.byte().argsort(dim=2, stable=True).expand_as(pixels)
    places = (torch.rand(barred.shape, generator=generator) + 2 * barred).argsort(2).expand_as(pixels)
    return torch.empty_like(pixels).scatter_(2, places, pixels.gather(2, sources)).flatten(1)


def _other_codes(point: Tensor, chosen: Tensor, low: Tensor, high: Tensor, generator: Generator) -> Tensor:
    """Give the chosen columns another code between their limits, each as likely as the next."""
    first = low.ceil()
    count = high.floor() - first + 1
    shift = 1 + (torch.rand(point.shape, generator=generator) * (count - 1)).floor()
    return (first + (point - first + shift) % count).where(chosen, point)


def _other_groups(
    point: Tensor, changed: Tensor, free: Tensor, columns: DiscreteColumns, generator: Generator
) -> Tensor:
    """Make another member the highest in as many one-hot groups as have changed, chosen at random."""
    if not len(columns.optional):
        return point
    members = (columns.group[:, None] == torch.arange(len(columns.optional))).float()
    groups = _shuffled(changed.float() @ members > 0, free.float() @ members > 0, 1, generator)
    claims = (1 - point) * (1 - torch.rand(point.shape, generator=generator) / 4)
    return claims.where(groups.float() @ members.T > 0, point)
