"""The worst rotation and translation of an image (Engstrom et al. 2019)."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from advgeom.attacks.images import ImageLayout
from advgeom.attacks.method import Method
from advgeom.attacks.result import Adversarial, Status, share
from advgeom.attacks.task import Task
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import require_count, require_positive
from advgeom.threat import ThreatModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each step of the grid is divided into this many steps of a lattice, on which the refinement moves.
SUBDIVISIONS = 8
PUBLISHED_SHIFTS = 5  # along each axis in the paper's grid. Shifts between pixels blur, which may fool too.
REFINEMENT_STEPS = (4, 2, 1)  # of the lattice; together they reach almost to the next point of the grid
REFINED_POINTS = 4  # the best points of the grid; the loss has many local maxima, and each costs 81 passes
NO_LIMIT = 1e30  # a finite budget that holds every image, so that nothing looks for a nearer example


@dataclass(frozen=True)
class Spatial(Method):
    """Find the rotation and translation with the largest margin toward the goal (Engstrom et al. 2019).

    An image is turned about its centre and then shifted, with bilinear interpolation:

        x'(p) = x(R(-angle) (p - shift)),   |angle| <= degrees,   |shift_right|, |shift_down| <= pixels

    What comes in from outside the frame is black, which is the lower bound, or 0 without one. The search
    tries a whole grid, as the paper does, and then refines its best points in ever smaller steps. It takes no
    gradients. `attack` returns a `Transformed`, which holds each angle and shift.

    Parameters
    ----------
    degrees
        The largest rotation in either direction.
    pixels
        The largest shift along each axis.
    angles, shifts
        The points of the grid: the number of angles, and of shifts along each axis, which are tried beside
        the paper's five. The defaults give every second degree and every whole pixel, and an image then
        costs about 2,300 passes.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x = torch.zeros(1, 1, 9, 9)
    >>> x[0, 0, 4, 4] = 1
    >>> def model(images):  # class 1 means light two pixels to the right of the centre
    ...     return images[:, 0, 4, [4, 6]]
    >>> ag.attack(model, x, [0], ag.attacks.Spatial(degrees=0, pixels=3)).shift
    tensor([[2., 0.]])
    """

    degrees: float = 30
    pixels: float = 3
    angles: int = 31
    shifts: int = 7

    def __post_init__(self) -> None:
        require_positive("degrees", self.degrees, or_zero=True)
        require_positive("pixels", self.pixels, or_zero=True)
        require_count("angles", self.angles, 2)
        require_count("shifts", self.shifts, 2)

    @property
    def limit(self) -> float:
        return NO_LIMIT

    @property
    def strongest(self) -> bool:
        return True

    @property
    def uses_gradients(self) -> bool:
        return False

    @property
    def in_norm(self) -> bool:
        return False

    def run(self, task: Task) -> None:
        grid = self._grid().to(task.rows.device).expand(len(task), -1, -1)
        points, margins = _best(grid, self._margins(task, grid), REFINED_POINTS)
        for step in REFINEMENT_STEPS:
            points, margins = self._refined(task, points, step)
        worst = _best(points, margins, 1)[0][:, 0]
        task.evaluate(self._perturbation(task, worst))
        task.best_so_far.stage[task.rows] = self._number(worst)

    def finish(self, result: Adversarial) -> "Transformed":
        _layout(result.threat)  # where no input needed an attack, nothing has looked at their shape yet
        assert result.stage is not None
        reach = self._reach.to(result.stage.device)
        digits = result.stage[:, None] // _place_values(reach) % (2 * reach + 1)
        found = self._transformation(digits - reach).where(result.status[:, None] == Status.FOUND, 0)
        found = found.where(result.success[:, None], math.nan)
        inherited = {field.name: getattr(result, field.name) for field in fields(result)}
        inherited["stage"] = None
        return Transformed(**inherited, angle=found[:, 0], shift=found[:, 1:])

    @property
    def _reach(self) -> Tensor:
        """The lattice steps from no change to the largest angle, and to the largest shift along each axis."""
        turns = (self.angles - 1) * SUBDIVISIONS // 2 if self.degrees else 0
        shifts = (self.shifts - 1) * SUBDIVISIONS // 2 if self.pixels else 0
        return torch.tensor([turns, shifts, shifts])

    def _grid(self) -> Tensor:
        """List the lattice points that are all tried."""
        turns, shifts, _ = self._reach.tolist()
        angles, own = (torch.arange(-side, side + 1, SUBDIVISIONS) for side in (turns, shifts))
        published = torch.linspace(-shifts, shifts, PUBLISHED_SHIFTS).long()
        both = torch.cat([torch.cartesian_prod(angles, along, along) for along in (own, published)])
        return self._mildest_first(both)

    def _mildest_first(self, points: Tensor) -> Tensor:
        """Sort lattice points, each once, so that a tie goes to the least change."""
        points = points.unique(dim=0)
        return points[(points / self._reach.clamp_min(1)).norm(dim=1).argsort(stable=True)]

    def _transformation(self, points: Tensor) -> Tensor:
        """Turn lattice points into (angle, shift to the right, shift down)."""
        largest = torch.tensor([self.degrees, self.pixels, self.pixels], device=points.device)
        return (points * largest / self._reach.clamp_min(1).to(points.device)).clamp(-largest, largest)

    def _number(self, points: Tensor) -> Tensor:
        """Give each lattice point the one number under which the loop carries it to `finish`."""
        reach = self._reach.to(points.device)
        return ((points + reach) * _place_values(reach)).sum(1)

    def _refined(self, task: Task, points: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Move each of a row's points to the best of itself and its neighbours, and return the margins."""
        reach = self._reach.to(points.device)
        neighbours = torch.cartesian_prod(*[torch.tensor([-step, 0, step])] * 3) * (self._reach > 0)
        moves = self._mildest_first(neighbours).to(points.device)
        around = (points[:, :, None] + moves).clamp(-reach, reach)
        margins = self._margins(task, around.flatten(1, 2)).view(around.shape[:3])
        best, margins = _best(around.flatten(0, 1), margins.flatten(0, 1), 1)
        return best.view(points.shape), margins.view(points.shape[:2])

    def _margins(self, task: Task, points: Tensor) -> Tensor:
        """Return the margin of each row at each of its lattice points. Few rows try several at once."""
        trials = task.afresh()
        margins = []
        for some in points.split(max(1, task.search.classifier.batch_size // len(task)), 1):
            repeated = trials.repeat(some.shape[1])
            tried = repeated.evaluate(self._perturbation(repeated, some.flatten(0, 1)))
            margins.append(tried.value.view(len(task), -1))
        task.best_so_far.queries.index_add_(0, task.rows, trials.best_so_far.queries)
        return torch.cat(margins, 1)

    def _perturbation(self, task: Task, points: Tensor) -> Tensor:
        """Return what must be added to each row to transform it as its lattice point says."""
        threat, layout = task.threat, _layout(task.threat)
        black = threat.lower.nan_to_num(neginf=0)
        images = layout.to_images(threat.unflatten(task.clean - black))
        moved = transform(images, *self._transformation(points).to(images).split([1, 2], 1))
        return threat.flatten(layout.to_inputs(moved)) + black - task.clean


def transform(images: Tensor, angle: Tensor, shift: Tensor) -> Tensor:
    """Turn each image anticlockwise by its angle in degrees, then shift it right and down, with zeros around.

    The images have shape (n, channels, height, width), the angles (n, 1) and the shifts (n, 2).
    """
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    back = torch.cat([cos, -sin, sin, cos], 1).view(-1, 2, 2)  # from a new pixel to its source
    # `affine_grid` measures each axis from -1 to 1, so unequal sides would shear the image without this.
    half = images.new_tensor([images.shape[3], images.shape[2]]) / 2
    affine = torch.cat([back * half, -(back * shift[:, None]).sum(2, keepdim=True)], 2) / half[:, None]
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def _layout(threat: ThreatModel) -> ImageLayout:
    return ImageLayout.of(threat.shape, threat.channel_axis, "Spatial")


def _place_values(reach: Tensor) -> Tensor:
    """Return what each coordinate of a lattice point counts for in its number."""
    sides = 2 * reach + 1
    return sides.cumprod(0) // sides


def _best(points: Tensor, margins: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Select each row's points of largest margin, with those margins. Of equal ones, the first wins."""
    order = margins.argsort(dim=1, descending=True, stable=True)[:, :count]
    return points.take_along_dim(order[..., None], 1), margins.gather(1, order)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Transformed(Adversarial):
    """The result of `Spatial`: an `Adversarial` with the rotation and translation behind each example.

    Its `distance` and `distances` only measure how much the pixels changed. The search did not try to keep
    them small, so they say nothing about robustness in a norm, and what compares them with a budget raises.

    Attributes
    ----------
    angle
        The rotation in degrees, anticlockwise, of shape (n,).
    shift
        The shift in pixels to the right and down, which follows the rotation, of shape (n, 2). Both are 0
        where the clean input met the goal, and NaN where nothing was found.
    inputs, examples, labels, targets, predicted, confidence, status, queries, abstained, rejected, notes
        As in `Adversarial`.
    norm, no_gradient, fell_back, spread, stage, schema, adaptations
        As in `Adversarial`, but with nothing to say about this attack.
    """

    angle: Tensor
    shift: Tensor

    @property
    def budget(self) -> float:
        """Raises, since the attack was not limited in a norm."""
        _refuse_norms()

    @property
    def threat(self) -> ThreatModel:
        """The bounds and levels under which the attack ran."""
        return self._as_plain().threat

    @property
    def failed(self) -> Tensor:
        """The inputs whose worst transformation fooled the model in the search, but not when judged."""
        return ~self.success & (False if self.rejected is None else self.rejected)

    @property
    def withstood(self) -> Tensor:
        """The inputs that no transformation fooled. One that the model rejects when clean is never right."""
        return ~self.success if self.abstained is None else ~self.success & ~self.abstained

    def fooled_within(self, budget: Any, norm: float | None = None) -> Tensor:
        """Raises, since the distances are not minimal."""
        _refuse_norms()

    def nearest(self, *others: Adversarial) -> Adversarial:
        """Raises, since another attack's examples are no rotations."""
        _refuse_norms()

    def accuracy(self, budget: Any = None) -> Tensor:
        """Return the share of inputs that `withstood`. It takes no budget."""
        return self.withstood.cpu().double().mean() if budget is None else super().accuracy(budget)

    def plot(self, **options: Any) -> "Figure":
        """Draw how often each angle was the worst."""
        from advgeom.attacks.image_figures import plot_angles

        return plot_angles(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        in_norms = {"distance", *self.distances}
        shared = {name: column for name, column in super().columns().items() if name not in in_norms}
        return shared | {"angle": self.angle, "shift_right": self.shift[:, 0], "shift_down": self.shift[:, 1]}

    def summary(self) -> dict[str, Any]:
        """Return the limits, the success rate on the inputs that needed an attack, and the accuracy."""
        attacked = self.status != Status.ALREADY_MET
        return {
            **{name: self.settings[name] for name in ("method", "degrees", "pixels")},
            "inputs": len(attacked),
            "attacked": int(attacked.sum()),
            "success_rate": share(self.success[attacked]),
            "accuracy": float(self.accuracy()),
        }

    def _as_plain(self) -> Adversarial:
        return Adversarial(**{field.name: getattr(self, field.name) for field in fields(Adversarial)})


def _refuse_norms() -> NoReturn:
    raise AdvgeomError(
        "This result holds rotations and translations, which have no budget in a norm. Read its `success`, "
        "`accuracy()`, `angle` and `shift`. For distances in a norm, run attacks.Minimal."
    )
