"""Sparse coding as ordinary layers."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.private_api import under_func_transform
from advgeom.core.validation import as_inputs, require_count, require_positive
from advgeom.sparse import dynamics
from advgeom.sparse.dictionaries import Convolution, Dictionary
from advgeom.sparse.dynamics import Schedule, all_true
from advgeom.sparse.equilibrium import Equilibrium, optimality
from advgeom.sparse.snapshots import Snapshots
from advgeom.sparse.step_gradients import Steps
from advgeom.sparse.thresholds import Rule

Sides = int | tuple[int, int]


class Inference(NamedTuple):
    """The state in which a run of the LCA ends and, if it was recorded, its course.

    Attributes
    ----------
    code, potentials
        The code a and the membrane potentials u.
    energy
        The energy of each input's code.
    gap
        The duality gap, which bounds how far the energy is above its minimum. It is NaN for a hard threshold.
    potential_course, energy_course
        The potentials and energies at the start and after each step, along a new first axis.
    """

    code: Tensor
    potentials: Tensor
    energy: Tensor
    gap: Tensor
    potential_course: Tensor | None = None
    energy_course: Tensor | None = None


class SparseCoder(nn.Module):
    """What `LCA` and `ConvLCA` share. The settings are plain attributes and may be changed at any time.

    Parameters
    ----------
    shape
        The shape of the weight, with one atom per entry of the first axis.
    snapshots
        Turns the weight into a dense or a convolutional dictionary.
    threshold, steps, step_size, signed, hard, group_size
        As for `LCA`.
    """

    group_size = 1  # for layers that were pickled without one

    def __init__(
        self,
        shape: tuple[int, ...],
        snapshots: Snapshots,
        threshold: float,
        steps: int | None,
        step_size: float | None,
        signed: bool,
        hard: bool,
        group_size: int,
    ) -> None:
        super().__init__()
        self.threshold = threshold
        self.steps = steps
        self.step_size = step_size
        self.signed = signed
        self.hard = hard
        self.group_size = group_size
        self.snapshots = snapshots
        self.weight = nn.Parameter(unit_atoms(torch.randn(shape)))
        self.rule()  # checks the settings

    def rule(self) -> Rule:
        """Check the settings, and return the threshold function that they describe."""
        require_positive("threshold", self.threshold, or_zero=self.steps is not None)
        if self.steps is not None:
            require_count("steps", self.steps)
        elif self.hard:
            raise AdvgeomError("A hard threshold has many equilibria. Set steps, or use the soft threshold.")
        if self.step_size is not None:
            require_positive("step_size", self.step_size)
        require_count("group_size", self.group_size)
        if len(self.weight) % self.group_size:
            raise AdvgeomError(
                f"{len(self.weight)} neurons do not divide into groups of {self.group_size}. Change either."
            )
        return Rule(float(self.threshold), bool(self.signed), bool(self.hard), int(self.group_size))

    def forward(self, x: Tensor) -> Tensor:
        """Return the code of `x`. It is differentiable in `x` and in the weights."""
        # A compiler would unroll the steps, and cannot see into the kernels.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._encode)(x)
        return self._encode(x)

    def infer(self, x: Tensor, *, start: Tensor | None = None, record: bool = False) -> Inference:
        """Compute the code with its potentials, energy and duality gap.

        The steps run as plain tensor code under autograd, which is slower than calling the layer.

        Parameters
        ----------
        x
            The inputs, as for calling the layer.
        start
            The first potentials in place of zeros, such as those of the last video frame.
        record
            Whether to return the potentials and the energy after every step.

        Returns
        -------
        Inference
            The final state, in the type of `x`.

        Raises
        ------
        AdvgeomError
            If `x` or `start` has the wrong shape or is not finite, the run diverges, or `record` is asked
            of the equilibrium.
        """
        rule = self.rule()
        rows, weight, batch = self._inputs(x)
        if self.steps is None and record:
            raise AdvgeomError("The equilibrium has no time course. Set steps, or pass record=False.")
        with torch.autocast(x.device.type, enabled=False):
            dictionary = self.snapshots.differentiable(weight)
            if self.steps is None:
                code = Equilibrium.apply(rows, weight, self.snapshots, rule)
                energy, gap, u = optimality(dictionary, rule, rows, code)
                courses: list[Tensor] = []
            else:
                schedule = self._schedule(
                    dictionary if under_func_transform() else self.snapshots.get(weight), rule
                )
                first = None if start is None else _start(start, dictionary.analyse(rows), batch)
                u, courses = dynamics.run_under_autograd(dictionary, schedule, rows, first, record)
                code = rule.code(u)
                energy, gap, _ = optimality(dictionary, rule, rows, code)
        parts = [code, u, energy, gap, *courses]
        parts = [part.reshape(batch + part.shape[1:]).to(x.dtype) for part in parts]
        return Inference(*parts[:4], *(part.movedim(len(batch), 0) for part in parts[4:]))

    def stable_step(self) -> float:
        """Return a step size up to which the soft threshold's energy is sure to fall, for any input."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return self.snapshots.get(self.weight.to(dtype)).stable_step

    def _encode(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(self.weight.device.type):
            with torch.autocast(self.weight.device.type, enabled=False):
                return self._encode(x)
        rule = self.rule()
        rows, weight, batch = self._inputs(x)
        if self.steps is None:
            code = Equilibrium.apply(rows, weight, self.snapshots, rule)
        elif under_func_transform() or rule.group_size > 1:  # `Steps` knows only single neurons
            return self.infer(x).code
        else:
            dictionary = self.snapshots.get(weight)
            if not torch.is_grad_enabled():
                rows, weight = rows.detach(), weight.detach()
            # The view is a graph node, from which `Steps` can tell whether the weights' gradient is wanted.
            code = Steps.apply(rows, weight.view_as(weight), dictionary, self._schedule(dictionary, rule))
        return (code if len(batch) == 1 else code.reshape(batch + code.shape[1:])).to(x.dtype)

    def _schedule(self, dictionary: Dictionary, rule: Rule) -> Schedule:
        step = dictionary.default_step if self.step_size is None else float(self.step_size)
        return Schedule(rule, int(self.steps or 0), step, step > dictionary.stable_step)

    def _inputs(self, x: Tensor) -> tuple[Tensor, Tensor, torch.Size]:
        """Check `x`. Return its rows and the weight, both in float32 or better, and the batch's shape."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise AdvgeomError(f"The LCA's input is {found}. Pass a floating-point tensor.")
        weight = self.weight
        rows, batch = self.rows(x)
        if x.device != weight.device:
            raise AdvgeomError(
                f"The input is on {x.device} and the LCA on {weight.device}. Move one with .to()."
            )
        dtype = torch.float64 if torch.float64 in (x.dtype, weight.dtype) else torch.float32
        rows = rows.to(dtype)
        if not _finite(rows):
            raise AdvgeomError("The LCA's input has NaN or infinite values. Drop those rows or fill them in.")
        return rows, weight.to(dtype), batch

    def rows(self, x: Tensor) -> tuple[Tensor, torch.Size]:
        """Return `x` as a batch with one leading axis, and the shape that this axis replaces."""
        raise NotImplementedError

    @classmethod
    def _from_weight(cls, weight: Any, axes: tuple[str, ...], **options: Any) -> Self:
        weight = as_inputs(weight, "weight")
        if weight.ndim != len(axes):
            raise AdvgeomError(f"weight has shape {tuple(weight.shape)}. Pass ({', '.join(axes)}).")
        sizes = (weight.shape[1], len(weight), *([weight.shape[2:]] if weight.ndim > 2 else []))
        with torch.random.fork_rng([]):
            layer = cls(*sizes, **options)  # type: ignore[arg-type]
        layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
        return layer

    def extra_repr(self) -> str:
        flags = [name for name in ("signed", "hard") if getattr(self, name)]
        names = ["threshold", "steps", "step_size", *flags, *["group_size"] * (self.group_size != 1)]
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.weight.shape[1]}, {len(self.weight)}, {settings}"


class LCA(SparseCoder):
    """Sparse coding by the locally competitive algorithm (Rozell et al. 2008; Paiton et al. 2020).

    From the potentials u = 0, the layer repeats

        u <- u + step_size (W x - (W W^T - I) a - u),    a = max(u - threshold, 0),

    and returns the code a. The steps lower the energy |x - a W|^2 / 2 + threshold |a|_1.

    Inputs are (..., inputs), or (n, ...) with that many values each, such as images. The dictionary W is the
    parameter `weight`, of shape (neurons, inputs). Neither it nor the input is normalised.

    Parameters
    ----------
    inputs, neurons
        The size of an input and of its code. The atoms start random, with length one.
    threshold
        The weight of the sparsity penalty, lambda, in the units of the input.
    steps
        The number of Euler steps, or None for the equilibrium, which minimises the energy. The authors'
        code counts the starting state as a step, so its 75 is 74 here.
    step_size
        The step dt / tau. The default is about 1 / |W|^2 and cannot diverge; the paper's is 1/30.
    signed
        Whether codes may be negative.
    hard
        Whether a = u past the threshold, without shrinking. This needs `steps`.
    group_size
        Above 1, this many neighbouring neurons share a threshold on the length of their potentials, and the
        penalty is the sum of the groups' lengths. That is group sparse coding, usually with `signed`.

    Raises
    ------
    AdvgeomError
        If a size or an option is invalid. A call raises it for bad inputs, and for a run that diverges.

    Examples
    --------
    >>> lca = LCA.from_weight(torch.eye(2), threshold=0.25, steps=None)
    >>> lca(torch.tensor([[1.0, 0.1]])).detach()
    tensor([[0.7500, 0.0000]])
    """

    def __init__(
        self,
        inputs: int,
        neurons: int,
        *,
        threshold: float = 0.25,
        steps: int | None = 75,
        step_size: float | None = None,
        signed: bool = False,
        hard: bool = False,
        group_size: int = 1,
    ) -> None:
        require_count("inputs", inputs)
        require_count("neurons", neurons)
        super().__init__(
            (neurons, inputs), Snapshots(Dictionary), threshold, steps, step_size, signed, hard, group_size
        )

    @classmethod
    def from_weight(cls, weight: Any, **options: Any) -> Self:
        """Make a layer with a copy of some atoms, on their device and in their type.

        Parameters
        ----------
        weight
            The atoms, of shape (neurons, inputs).
        **options
            The keyword options of the class.

        Returns
        -------
        LCA
            The new layer.

        Raises
        ------
        AdvgeomError
            If `weight` has another number of axes or is not finite, or an option is invalid.
        """
        return cls._from_weight(weight, ("neurons", "inputs"), **options)

    def rows(self, x: Tensor) -> tuple[Tensor, torch.Size]:
        inputs = self.weight.shape[1]
        for batch in (x.shape[:-1], x.shape[:1]):
            if x.ndim and math.prod(x.shape[len(batch) :]) == inputs:
                return x.reshape(batch.numel(), inputs), batch
        raise AdvgeomError(f"The input has shape {tuple(x.shape)}, but this LCA takes (n, {inputs}).")


class ConvLCA(SparseCoder):
    """`LCA` with each atom repeated across the image, so that W x is `conv2d(x, weight, stride, padding)`.

    It takes (n, channels, height, width) and returns (n, neurons, rows, columns), as `nn.Conv2d` does.
    Only the image is reconstructed: atoms are cut off where they overhang into the padding.

    Parameters
    ----------
    channels, neurons
        The channels of the input and of the code.
    kernel_size, stride, padding
        As for `nn.Conv2d`: one number, or a pair for height and width.
    threshold, steps, step_size, signed, hard, group_size
        As for `LCA`.

    Raises
    ------
    AdvgeomError
        As for `LCA`.
    """

    def __init__(
        self,
        channels: int,
        neurons: int,
        kernel_size: Sides,
        *,
        stride: Sides = 1,
        padding: Sides = 0,
        threshold: float = 0.25,
        steps: int | None = 75,
        step_size: float | None = None,
        signed: bool = False,
        hard: bool = False,
        group_size: int = 1,
    ) -> None:
        require_count("channels", channels)
        require_count("neurons", neurons)
        stride = _sides("stride", stride, 1)
        padding = _sides("padding", padding, 0)
        self._geometry = stride, padding
        shape = (neurons, channels, *_sides("kernel_size", kernel_size, 1))
        snapshots = Snapshots(partial(Convolution, stride=stride, padding=padding))
        super().__init__(shape, snapshots, threshold, steps, step_size, signed, hard, group_size)

    @classmethod
    def from_weight(cls, weight: Any, **options: Any) -> Self:
        """Make a layer with a copy of some atoms, on their device and in their type.

        Parameters
        ----------
        weight
            The atoms, of shape (neurons, channels, height, width).
        **options
            The keyword options of the class.

        Returns
        -------
        ConvLCA
            The new layer.

        Raises
        ------
        AdvgeomError
            If `weight` has another number of axes or is not finite, or an option is invalid.
        """
        return cls._from_weight(weight, ("neurons", "channels", "height", "width"), **options)

    @property
    def stride(self) -> tuple[int, int]:
        return self._geometry[0]

    @property
    def padding(self) -> tuple[int, int]:
        return self._geometry[1]

    def rows(self, x: Tensor) -> tuple[Tensor, torch.Size]:
        channels, *sizes = self.weight.shape[1:]
        height, width = (max(1, size - 2 * pad) for size, pad in zip(sizes, self.padding, strict=True))
        if x.ndim not in (3, 4) or x.shape[-3] != channels or x.shape[-2] < height or x.shape[-1] < width:
            raise AdvgeomError(
                f"The input has shape {tuple(x.shape)}, but the layer takes (n, {channels}, height, width) "
                f"of at least {height}x{width} pixels."
            )
        return x if x.ndim == 4 else x[None], x.shape[:-3]

    def extra_repr(self) -> str:
        sides = f"kernel_size={tuple(self.weight.shape[2:])}, stride={self.stride}, padding={self.padding}"
        return f"{super().extra_repr()}, {sides}"


def unit_atoms(weight: Tensor) -> Tensor:
    """Scale each atom to length one."""
    return nn.functional.normalize(weight.flatten(1), dim=1, eps=1e-30).view_as(weight)


def orthonormal_groups(weight: Tensor, group_size: int) -> Tensor:
    """Return the nearest atoms that have length one, and are at right angles within each group."""
    if group_size == 1:
        return unit_atoms(weight)
    left, _, right = torch.linalg.svd(unit_atoms(weight).view(-1, group_size, weight[0].numel()), False)
    return (left @ right).view_as(weight)


def _finite(rows: Tensor) -> bool:
    """Say whether all values are finite. NumPy is tried first, as torch's threads would slow the kernels."""
    if rows.is_cpu and not under_func_transform():
        return bool(np.isfinite(rows.detach().numpy()).all())
    return all_true(rows.isfinite())


def _start(start: Tensor, drive: Tensor, batch: torch.Size) -> Tensor:
    """Check the first potentials that the user gave, and shape them like the drive."""
    shape = batch + drive.shape[1:]
    if not isinstance(start, Tensor) or start.shape != shape or not all_true(start.isfinite()):
        raise AdvgeomError(
            f"start must be a finite tensor of potentials, shaped like the code: {tuple(shape)}."
        )
    return start.reshape(drive.shape).to(drive)


def _sides(name: str, value: Sides, least: int) -> tuple[int, int]:
    """Check a size that is one number or a pair, and return it as a pair."""
    down, across = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    require_count(name, down, least)
    require_count(name, across, least)
    return int(down), int(across)
