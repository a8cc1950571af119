"""Dictionary learning: finding atoms that code the data with little energy."""

import math
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from advgeom.core.errors import AdvgeomError
from advgeom.core.progress import progress
from advgeom.core.storage import PathLike, fingerprint, read_tensors, write_tensors
from advgeom.core.validation import as_inputs, require_count, require_positive
from advgeom.sparse import cpu_dispatch
from advgeom.sparse.dictionaries import Convolution, Dictionary, per_row, row_sum
from advgeom.sparse.equilibrium import fista
from advgeom.sparse.layers import LCA, ConvLCA, Sides, SparseCoder, orthonormal_groups, unit_atoms

BATCHES = {"fast": 1000, "paper": 50_000}  # each method's default; more gives a lower energy
SAVE_SECONDS = 10.0  # the most work that a killed run loses

# The default threshold is the larger of two, which are near the paper's for digits and for whitened scenes.
THRESHOLD_PER_LENGTH = 0.025  # times the length of what an atom covers
THRESHOLD_PER_RMS = 0.36  # times the root mean square of the data

# The method "paper".
PAPER_BATCH = 100
PAPER_RATE = 9  # over the squared length of the inputs, so that the data's scale does not matter
PAPER_HALVING = 0.7  # the share of the run after which the rate is halved

# The method "fast".
LEAST_BATCH = 256  # codes per batch; larger dictionaries get more, so that most atoms are used in each
CORRELATED_POSITIONS = 8  # a convolution needs this many times more codes, because neighbours are alike
RATE_SCALE = 3.5  # the default rate is this over the root of the number of batches
LARGEST_RATE = 0.3  # in radians, which limits that default in a short run
RATE_DECAY = 1.5  # the rate is at most this times the share of the run that is left
MOMENTUM = 0.7  # smooths the gradient over about three batches
POWER_UPDATE = 0.1  # each batch's weight in the running mean that normalises the gradient
SWEEPS = 14  # of coordinate descent on the CPU; rough codes are enough for a gradient
FISTA_STEPS = 50  # take the place of those sweeps where no kernel applies
EXACT_ATOMS = 80  # codes this sparse are cheap to make exact, and rough ones stall where atoms are alike
ANNEALING_FACTOR = 5.0  # the threshold starts this many times too high, which makes early codes cheap
ANNEALING_SHARE = 0.8  # of the run, over which it falls to its value
STARTING_IMAGES = 64  # the fewest images from which a convolution's first atoms are cut
TRACE_SHARE = 1e-3  # of an atom that remains when it is replaced, so that no two atoms are the same

# Replacing atoms.
PATIENCE = 10  # an atom is dead after being idle for this many inputs per atom of the dictionary
USE_UPDATE = 0.2  # each batch's weight in the running mean of an atom's use
REVIEW_EVERY = 16  # batches between searches for redundant atoms, in which new ones can settle
REVIEW_SHARE = 0.6  # of the run; an atom that is replaced later has no time to learn
STARVED_SHARE = 0.2  # of the median atom's use, below which an atom is redundant
ATOMS_PER_STARVED = 200  # one review replaces one starved atom, and another for each this many atoms
DUPLICATE_CORRELATION = 0.9  # of two atoms that are more alike, one is redundant


def learn_dictionary(
    x: Any,
    neurons: int,
    *,
    threshold: float | None = None,
    kernel_size: Sides | None = None,
    method: Literal["fast", "paper"] = "fast",
    batches: int | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    **options: Any,
) -> SparseCoder:
    """Fit atoms of unit length to the rows of `x`, by gradient descent on the energy of their codes.

    The method "paper" is the rule of Paiton et al. (2020, equation 5). From atoms of noise, it repeats
    W += rate * mean(a^T (x - a W)) on batches that the layer itself codes.

    The method "fast" starts from inputs, codes them roughly, and turns every atom by about the same angle,
    `rate`, along its smoothed gradient, so that rare atoms learn as quickly as common ones. Its threshold
    starts high, which makes early codes cheap and atoms local.

    In both, atoms that fall silent are redrawn from badly coded inputs. With a `group_size`, the atoms of a
    group are kept at right angles, since otherwise they would lower the penalty by becoming copies.

    Parameters
    ----------
    x
        The inputs, of shape (n, ...), or (n, channels, height, width) for a convolution.
    neurons
        The number of atoms.
    threshold
        The layer's threshold. The default follows the data's scale.
    kernel_size
        The size of the atoms of a convolutional dictionary.
    method
        "fast" or "paper".
    batches
        The number of updates: by default 1,000, or 50,000 for "paper".
    batch_size
        The inputs per update. The default is half the neurons and at least 256, or 100 for "paper". A
        convolution counts its positions as inputs.
    rate
        The learning rate. The default follows from `batches`, or for "paper" from the data's scale.
    checkpoint
        A file to which the state is saved every ten seconds and at the end. The same call continues from it.
    seed
        Decides the first atoms and the batches.
    **options
        Further options of `LCA` or `ConvLCA`.

    Returns
    -------
    SparseCoder
        An `LCA`, or with `kernel_size` a `ConvLCA`, on the device of `x`.

    Raises
    ------
    AdvgeomError
        If `x` is empty or zero, an option is invalid, the checkpoint belongs to another call, or the
        threshold is so high that no atom responds.

    Examples
    --------
    >>> lca = learn_dictionary(torch.eye(4), 4, batches=5)
    >>> lca.weight.shape
    torch.Size([4, 4])
    """
    if method not in BATCHES:
        raise AdvgeomError(f"method is {method!r}. Choose from: {', '.join(BATCHES)}.")
    batches = BATCHES[method] if batches is None else batches
    require_count("batches", batches)
    require_count("seed", seed, 0)
    x = as_inputs(x)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    layer = _new_layer(x, neurons, kernel_size, options)
    x = x.flatten(1) if kernel_size is None else x
    rms = _root_mean_square(x)
    length = rms * math.sqrt(layer.weight[0].numel())  # of what one atom covers

    default_threshold = max(THRESHOLD_PER_LENGTH * length, THRESHOLD_PER_RMS * rms)
    layer.threshold = default_threshold if threshold is None else threshold
    require_positive("threshold", layer.threshold)
    if layer.hard and method == "fast":
        raise AdvgeomError(
            'The fast method needs a soft threshold. Set layer.hard afterwards, or use "paper".'
        )
    if layer.group_size > layer.weight[0].numel():
        raise AdvgeomError(
            f"group_size is {layer.group_size}, which is more than an atom has values. Lower it."
        )
    if batch_size is None:
        batch_size = _default_batch_size(layer, x, method)
    if rate is None:
        rate = (
            PAPER_RATE / length**2
            if method == "paper"
            else min(LARGEST_RATE, RATE_SCALE / math.sqrt(batches))
        )
    require_count("batch_size", batch_size)
    require_positive("rate", rate)

    learner = _Learner(layer, x, method, batches, batch_size, rate, seed)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        layer.weight.copy_(learner.run(None if checkpoint is None else Path(checkpoint)))
    if not layer.rule().code(_drives(layer, x[:: math.ceil(len(x) / batch_size)])).any():
        raise AdvgeomError(
            f"No atom responds at threshold {layer.threshold:g} to inputs of length about {length:.3g}. "
            "Lower the threshold, or leave it out."
        )
    return layer


def _new_layer(x: Tensor, neurons: int, kernel_size: Sides | None, options: dict[str, Any]) -> SparseCoder:
    """Make a layer for inputs like `x`, without disturbing the caller's random numbers."""
    if kernel_size is not None and x.ndim != 4:
        raise AdvgeomError(
            f"x has shape {tuple(x.shape)}, but kernel_size needs (n, channels, height, width)."
        )
    with torch.random.fork_rng([]):
        if kernel_size is None:
            return LCA(x.shape[1:].numel(), neurons, **options).to(x.device, x.dtype)
        return ConvLCA(x.shape[1], neurons, kernel_size, **options).to(x.device, x.dtype)


def _root_mean_square(x: Tensor) -> float:
    """Return the mean over the inputs of each one's root mean square."""
    if not x.any():
        raise AdvgeomError("x is empty or all zeros. Pass the inputs that the atoms are to code.")
    return float(x.flatten(1).norm(dim=1).mean()) / math.sqrt(x[0].numel())


def _drives(layer: SparseCoder, x: Tensor) -> Tensor:
    """Return the products W x of the layer's atoms with some inputs."""
    return layer.snapshots.build(layer.weight.detach()).analyse(layer.rows(x)[0])


def _default_batch_size(layer: SparseCoder, x: Tensor, method: str) -> int:
    neurons = len(layer.weight)
    positions = _drives(layer, x[:1]).numel() // neurons
    if method == "paper":
        return math.ceil(PAPER_BATCH / positions)
    codes = max(LEAST_BATCH, neurons // 2) * (CORRELATED_POSITIONS if isinstance(layer, ConvLCA) else 1)
    return math.ceil(codes / positions)


@dataclass
class _State:
    """All that one batch hands to the next, with one row per atom."""

    weight: Tensor
    velocity: Tensor
    power: Tensor  # the running mean square of the gradient's length
    use: Tensor  # the running mean square of the atom's code
    idle: Tensor  # inputs, or image positions, since the atom was last active


@dataclass(frozen=True)
class _Learner:
    """One run of `learn_dictionary`. Each batch has its own random stream, so a resumed run is the same."""

    layer: SparseCoder
    x: Tensor
    method: str
    batches: int
    batch_size: int
    rate: float
    seed: int

    def run(self, checkpoint: Path | None) -> Tensor:
        """Return the learned atoms."""
        settings = repr([self.layer, self.method, self.batches, self.batch_size, self.rate, self.seed])
        name = fingerprint({"x": self.x}, settings) if checkpoint else ""
        if checkpoint and checkpoint.exists():
            state, finished = self._restore(checkpoint, name)
        else:
            state, finished = self._start(), 0
        saved_at = time.monotonic()
        with progress("Learning atoms", self.batches) as advance:
            advance(finished)
            for batch in range(finished + 1, self.batches + 1):
                self._step(state, batch)
                advance(1)
                if checkpoint and (batch == self.batches or time.monotonic() - saved_at >= SAVE_SECONDS):
                    header = {"kind": "dictionary checkpoint", "run": name, "batch": batch}
                    write_tensors(checkpoint, vars(state), header)
                    saved_at = time.monotonic()
        return state.weight

    def _restore(self, checkpoint: Path, name: str) -> tuple[_State, int]:
        tensors, header = read_tensors(checkpoint)
        if header.get("run") != name:
            raise AdvgeomError(f"{checkpoint} was made with other data or settings. Name another checkpoint.")
        return _State(**{key: value.to(self.x.device) for key, value in tensors.items()}), header["batch"]

    def _start(self) -> _State:
        """Draw the first atoms: noise, or for the fast method patches of the inputs."""
        random = np.random.default_rng([self.seed, 0])
        neurons = len(self.layer.weight)
        weight = unit_atoms(torch.from_numpy(random.standard_normal(self.layer.weight.shape)).to(self.x))
        if self.method == "fast":
            count = min(len(self.x), max(self.batch_size, neurons if weight.ndim == 2 else STARTING_IMAGES))
            inputs = self.x[random.choice(len(self.x), count, replace=False)]
            patches = _patches(self.layer.snapshots.build(weight), inputs)
            rows = _draw(row_sum(patches.square()), neurons, random)
            weight[: len(rows)] = unit_atoms(unit_atoms(patches[rows]) + TRACE_SHARE * weight[: len(rows)])
        weight = orthonormal_groups(weight, self.layer.group_size) if self.layer.group_size > 1 else weight
        return _State(weight, torch.zeros_like(weight), *(weight.new_zeros(neurons) for _ in range(3)))

    def _step(self, state: _State, batch: int) -> None:
        """Code one batch, move the atoms along their gradient, and redraw those that are of no use."""
        random = np.random.default_rng([self.seed, batch])
        done = (batch - 0.5) / self.batches
        x = self.x[random.integers(len(self.x), size=self.batch_size)]
        dictionary = self.layer.snapshots.build(state.weight)
        code = self._code(dictionary, x, done)
        residual = x - dictionary.synthesise(code, x.shape[1:])
        gradient = dictionary.correlate(code, residual)
        codes = code.numel() // code.shape[1]
        if self.method == "paper":
            weight = state.weight.add(gradient, alpha=self.rate / codes / (2 if done > PAPER_HALVING else 1))
        else:
            _update_velocity(state, gradient, batch)
            weight = state.weight.add(state.velocity, alpha=self.rate * min(1, RATE_DECAY * (1 - done)))

        use = row_sum(code.square().sum(0, keepdim=True).transpose(0, 1))
        state.use.lerp_(use, USE_UPDATE)
        state.idle = torch.where(use > 0, 0, state.idle + codes)
        useless = state.idle > PATIENCE * len(weight)
        if self.method == "fast" and batch % REVIEW_EVERY == 0 and done < REVIEW_SHARE:
            useless |= self._redundant(dictionary, state.use)
        dead = useless.nonzero()[:, 0]
        if len(dead):
            badly_coded = _draw(row_sum(_patches(dictionary, residual).square()), len(dead), random)
            dead = dead[: len(badly_coded)]
            weight[dead] += (1 / TRACE_SHARE) * unit_atoms(_patches(dictionary, x)[badly_coded])
            state.velocity[dead] = 0
            state.idle[dead] = 0
        state.weight = orthonormal_groups(weight, self.layer.group_size)

    def _redundant(self, dictionary: Dictionary, use: Tensor) -> Tensor:
        """Mark the signs of a local minimum: the weakest atoms if hardly used, and one of two duplicates."""
        weakest = use <= use.sort().values[len(use) // ATOMS_PER_STARVED]
        redundant = weakest & (use < STARVED_SHARE * use.median())
        if len(use) <= cpu_dispatch.MAX_NEURONS:
            correlations = self.layer.rule()._replace(group_size=1).excitation(dictionary.gram).triu(1)
            redundant |= (correlations > DUPLICATE_CORRELATION).any(0)[: len(use)]
        return redundant

    def _code(self, dictionary: Dictionary, x: Tensor, done: float) -> Tensor:
        """Code a batch, when the share `done` of the run is over."""
        if self.method == "paper":
            self.layer.weight.copy_(dictionary.weight)
            return self.layer(x)
        rule = self.layer.rule()
        rule = rule._replace(
            threshold=rule.threshold * ANNEALING_FACTOR ** max(0.0, 1 - done / ANNEALING_SHARE)
        )
        if cpu_dispatch.has_dense_kernels(dictionary, rule):
            return cpu_dispatch.rough_lasso(dictionary, rule, x, SWEEPS, EXACT_ATOMS)
        return next(islice(fista(dictionary, rule, x), FISTA_STEPS, None))


def _update_velocity(state: _State, gradient: Tensor, batch: int) -> None:
    """Add to the momentum each atom's gradient along the unit sphere, scaled to a length of about one."""
    gradient.addcmul_(per_row(row_sum(gradient * state.weight), gradient), state.weight, value=-1)
    state.power.lerp_(gradient.flatten(1).norm(dim=1).square(), max(POWER_UPDATE, 1 / batch))
    gradient /= per_row(state.power.sqrt().clamp_min(torch.finfo(gradient.dtype).tiny), gradient)
    state.velocity.lerp_(gradient, max(1 - MOMENTUM, 1 / batch))


def _patches(dictionary: Dictionary, x: Tensor) -> Tensor:
    """Return every part of the inputs that one atom covers, shaped like atoms."""
    if not isinstance(dictionary, Convolution):
        return x
    shape = dictionary.weight.shape[1:]
    patches = functional.unfold(x, tuple(shape[1:]), padding=dictionary.padding, stride=dictionary.stride)
    return patches.mT.reshape(-1, *shape)


def _draw(chances: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Draw up to `count` different rows in proportion to their chances (Efraimidis and Spirakis 2006)."""
    keys = chances / torch.from_numpy(random.exponential(size=len(chances))).to(chances)
    return keys.topk(min(count, int(chances.count_nonzero()))).indices
