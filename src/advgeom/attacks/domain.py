"""The inputs that an attack may return: inside the bounds, on the levels, in the user's number type."""

import math

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.synchronisation import at_hand, possibly
from advgeom.core.validation import Bounds, as_box, require_count
from advgeom.threat.norms import channels, size


class Domain:
    """Attacks work on flat rows in at least float32. This maps them onto inputs that can be stored."""

    def __init__(self, x: Tensor, bounds: Bounds, levels: int | None, device: torch.device) -> None:
        self.shape = tuple(x.shape[1:])
        self.channels = channels(self.shape)
        self.stored = x.dtype
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self.lower, self.upper = (side.flatten().to(device, self.dtype) for side in as_box(bounds, x))
        self.span = self.upper - self.lower
        self.width = float(self.span.max())
        self.bounded = self.width < math.inf
        self.levels = levels
        self.coarse = levels is not None or self.stored != self.dtype
        self.tolerance = 0.0  # k / 255 and (k + 8) / 255 differ by 8 / 255 only up to rounding
        if levels is not None:
            require_count("levels", levels, 2)
            if not self.bounded:
                raise AdvgeomError(
                    "levels divide the range between the bounds. Pass finite bounds with them."
                )
            self.tolerance = (
                2 * torch.finfo(torch.float32).eps * float(self.upper.abs().maximum(self.lower.abs()).max())
            )

    def size(self, change: Tensor, norm: float) -> Tensor:
        return size(change.view(-1, *self.shape) if norm == 0 else change, norm)

    def snap(self, clean: Tensor, change: Tensor) -> Tensor:
        """The valid input nearest to clean + change."""
        point = (clean + change).clamp_(self.lower, self.upper)
        if self.levels is not None:
            index = ((point - self.lower) / self.span * (self.levels - 1)).round_().nan_to_num_(0)
            point = (index / (self.levels - 1) * self.span + self.lower).clamp_(self.lower, self.upper)
            point = point.where((point - clean).abs() > self.tolerance, clean)
        return point.to(self.stored).to(self.dtype)

    def on_levels(self, x: Tensor) -> bool:
        clean = x[:256].flatten(1).to(self.lower)
        return torch.equal(self.snap(clean, torch.zeros_like(clean)), clean)

    def inside(self, clean: Tensor, reach: float) -> Tensor:
        """The largest change per feature, up to the signed `reach`, that gives a valid input."""
        point = self.snap(clean, torch.full_like(clean, reach))
        if self.levels is None:
            back = point.to(self.stored).nextafter(clean.to(self.stored)).to(self.dtype)
        else:
            back = self.snap(clean, point - clean - math.copysign(1, reach) * self.span / (self.levels - 1))
        return point.where((point - clean).abs() <= abs(reach) + self.tolerance, back) - clean

    def snap_within(self, clean: Tensor, change: Tensor, norm: float, budget: float) -> Tensor:
        """As `snap`, with the change scaled down where rounding would carry it past the budget."""
        point = self.snap(clean, change)
        over = self.size(point - clean, norm) > budget + self.tolerance
        if possibly(over):
            rows = over.nonzero()[:, 0] if at_hand(over.device) else slice(None)
            clean, change = clean[rows], change[rows]
            scale = change.new_zeros(len(change), 1)
            for halving in range(1, 11):
                trial = scale + 0.5**halving
                fits = self.size(self.snap(clean, trial * change) - clean, norm) <= budget
                scale = trial.where(fits[:, None], scale)
            point[rows] = self.snap(clean, scale * change).where(over[rows, None], point[rows])
        return point
