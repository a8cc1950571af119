"""Learning atoms that code the data with little energy."""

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
from advgeom.sparse import tuned
from advgeom.sparse.dictionaries import Convolution, Dictionary, row_sum, rows_of
from advgeom.sparse.equilibrium import accelerate
from advgeom.sparse.layers import LCA, ConvLCA, Sides, SparseCoder, unit_atoms

BATCHES = {"fast": 1000, "paper": 50_000}
SWEEPS, ITERATIONS = 14, 50  # of coordinate descent on the CPU, or else of FISTA
FEW = 80  # codes this sparse are cheap to make exact, and rough ones stall learning where atoms are alike
MOMENTUM = 0.7
SPEED = 3.5  # the default rate is this over the root of the number of batches
OPENING, OPENING_SHARE = 5.0, 0.8  # the threshold starts this many times too high, for that share of the run
PATIENCE = 10  # an atom is dead after being idle for this many inputs per atom
REVIEW_EVERY, REVIEW_SHARE = 16, 0.6  # spare atoms are sought this often, for that share of the run
STARVED, TWINS = 0.2, 0.9  # a share of the median atom's use, and a correlation
SAVE_SECONDS = 10.0


@dataclass
class _State:
    """All that one batch hands to the next; one row per atom."""

    weight: Tensor
    velocity: Tensor
    power: Tensor  # the running mean square of the gradient's length
    use: Tensor  # the running mean square of the atom's code
    idle: Tensor  # inputs, or image positions, since the atom was last active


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
    """An `LCA`, or with `kernel_size` a `ConvLCA`, with unit-length atoms fitted to the rows of `x`.

    `options` go to the layer. The default threshold follows the data's scale, and is near the paper's for
    both digits and whitened scenes. Atoms that fall silent are redrawn from badly coded inputs.

    "paper" is the rule of Paiton et al. (2020, equation 5): from noise, W += rate * mean(a^T (x - a W))
    over batches of 100 that the layer itself codes. "fast" starts from inputs, codes them quickly, and turns
    every atom by about the same angle, `rate`, along its smoothed gradient, so that rare atoms learn as
    quickly as common ones. Its threshold starts high, which makes early codes cheap and atoms local.

    The state is saved to `checkpoint` every ten seconds and at the end. The same call continues from there.
    """
    if method not in BATCHES:
        raise AdvgeomError(f"method is {method!r}. Choose from: {', '.join(BATCHES)}.")
    x, batches = as_inputs(x), BATCHES[method] if batches is None else batches
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    require_count("batches", batches)
    require_count("seed", seed, 0)
    if kernel_size is not None and x.ndim != 4:
        raise AdvgeomError(
            f"x has shape {tuple(x.shape)}, but kernel_size needs (n, channels, height, width)."
        )
    if not len(x) or not (level := float(x.flatten(1).norm(dim=1).mean()) / math.sqrt(x[0].numel())):
        raise AdvgeomError("x is empty or all zeros. Pass the inputs that the atoms are to code.")
    with torch.random.fork_rng([]):
        if kernel_size is None:
            x, layer = x.flatten(1), LCA(x[0].numel(), neurons, **options)
        else:
            layer = ConvLCA(x.shape[1], neurons, kernel_size, **options)  # type: ignore[assignment]
    layer.to(x.device, x.dtype)
    norm = level * math.sqrt(layer.weight[0].numel())
    layer.threshold = max(0.025 * norm, 0.36 * level) if threshold is None else threshold
    require_positive("threshold", layer.threshold)
    if layer.hard and method == "fast":
        raise AdvgeomError(
            'The fast method needs a soft threshold. Set layer.hard afterwards, or use "paper".'
        )
    positions = layer.snapshots.plain(layer.weight.detach()).analyse(layer.rows(x[:1])[0]).numel() // neurons
    if batch_size is None:
        wanted = 100 if method == "paper" else max(256, neurons // 2) * (1 if kernel_size is None else 8)
        batch_size = -(-wanted // positions)
    if rate is None:
        rate = 9 / norm**2 if method == "paper" else min(0.3, SPEED / math.sqrt(batches))
    require_count("batch_size", batch_size)
    require_positive("rate", rate)

    lesson = _Lesson(layer, x, method, batches, batch_size, rate, seed)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        layer.weight.copy_(lesson.run(None if checkpoint is None else Path(checkpoint)))
    if (
        not layer.rule()
        .code(layer.snapshots.plain(layer.weight.detach()).analyse(x[:: -(-len(x) // batch_size)]))
        .any()
    ):
        raise AdvgeomError(
            f"No atom responds at threshold {layer.threshold:g} to inputs of length about {norm:.3g}. "
            "Lower the threshold, or leave it out."
        )
    return layer


@dataclass(frozen=True)
class _Lesson:
    layer: SparseCoder
    x: Tensor
    method: str
    batches: int
    batch_size: int
    rate: float
    seed: int

    def run(self, checkpoint: Path | None) -> Tensor:
        settings = repr([value for value in vars(self).values() if value is not self.x])
        name = fingerprint({"x": self.x}, settings) if checkpoint else ""
        state, first = (
            self._restore(checkpoint, name) if checkpoint and checkpoint.exists() else (self._start(), 0)
        )
        saved = time.monotonic()
        with progress("Learning atoms", self.batches) as advance:
            advance(first)
            for batch in range(first + 1, self.batches + 1):
                self._step(state, batch)
                advance(1)
                if checkpoint and (batch == self.batches or time.monotonic() - saved >= SAVE_SECONDS):
                    write_tensors(
                        checkpoint,
                        vars(state),
                        {"kind": "dictionary checkpoint", "run": name, "batch": batch},
                    )
                    saved = time.monotonic()
        return state.weight

    def _restore(self, checkpoint: Path, name: str) -> tuple[_State, int]:
        tensors, header = read_tensors(checkpoint)
        if header.get("run") != name:
            raise AdvgeomError(f"{checkpoint} was made with other data or settings. Name another checkpoint.")
        return _State(**{key: value.to(self.x.device) for key, value in tensors.items()}), header["batch"]

    def _start(self) -> _State:
        random, shape = np.random.default_rng([self.seed, 0]), self.layer.weight.shape
        weight = unit_atoms(torch.from_numpy(random.standard_normal(shape)).to(self.x))
        if self.method == "fast":  # a trace of the noise stays, so that no two atoms are the same
            count = min(len(self.x), max(self.batch_size, shape[0] if weight.ndim == 2 else 64))
            pieces = _pieces(
                self.layer.snapshots.plain(weight), self.x[random.choice(len(self.x), count, False)]
            )
            rows = _draw(row_sum(pieces.square()), shape[0], random)
            weight[: len(rows)] = unit_atoms(unit_atoms(pieces[rows]) + 1e-3 * weight[: len(rows)])
        return _State(weight, torch.zeros_like(weight), *(weight.new_zeros(shape[0]) for _ in range(3)))

    def _step(self, state: _State, batch: int) -> None:
        random, done = np.random.default_rng([self.seed, batch]), (batch - 0.5) / self.batches
        x = self.x[random.integers(len(self.x), size=self.batch_size)]
        dictionary = self.layer.snapshots.plain(state.weight)
        code = self._code(dictionary, x, done)
        residual = x - dictionary.synthesise(code, x.shape[1:])
        gradient, seen = dictionary.correlate(code, residual), code.numel() // code.shape[1]
        if self.method == "paper":
            weight = state.weight.add(gradient, alpha=self.rate / seen / (2 if done > 0.7 else 1))
        else:
            gradient.addcmul_(rows_of(row_sum(gradient * state.weight), gradient), state.weight, value=-1)
            state.power.lerp_(gradient.flatten(1).norm(dim=1).square(), max(0.1, 1 / batch))
            gradient /= rows_of(state.power.sqrt().clamp_min(torch.finfo(x.dtype).tiny), gradient)
            state.velocity.lerp_(gradient, max(1 - MOMENTUM, 1 / batch))
            weight = state.weight.add(state.velocity, alpha=self.rate * min(1, 1.5 * (1 - done)))

        use = row_sum(code.square().sum(0, keepdim=True).transpose(0, 1))
        state.use.lerp_(use, 0.2)
        state.idle = torch.where(use > 0, 0, state.idle + seen)
        useless = state.idle > PATIENCE * len(weight)
        if self.method == "fast" and batch % REVIEW_EVERY == 0 and done < REVIEW_SHARE:
            useless |= self._spare(dictionary, state.use)
        if len(dead := useless.nonzero()[:, 0]):
            rows = _draw(row_sum(_pieces(dictionary, residual).square()), len(dead), random)
            dead = dead[: len(rows)]
            weight[dead] += 1e3 * unit_atoms(_pieces(dictionary, x)[rows])
            state.velocity[dead] = state.idle[dead] = 0
        state.weight = unit_atoms(weight)

    def _spare(self, dictionary: Dictionary, use: Tensor) -> Tensor:
        """The marks of a local minimum: the weakest atoms if hardly used, and one of any two twins."""
        spare = (use < STARVED * use.median()) & (use <= use.kthvalue(1 + len(use) // 200).values)
        if len(use) <= tuned.MAX_NEURONS:
            spare |= (self.layer.rule().pull(dictionary.gram).triu(1) > TWINS).any(0)[: len(use)]
        return spare

    def _code(self, dictionary: Dictionary, x: Tensor, done: float) -> Tensor:
        if self.method == "paper":
            self.layer.weight.copy_(dictionary.weight)
            return self.layer(x)
        rule = self.layer.rule()
        rule = rule._replace(threshold=rule.threshold * OPENING ** max(0.0, 1 - done / OPENING_SHARE))
        if tuned.fits(dictionary):
            return tuned.lasso(dictionary, rule, x, SWEEPS, FEW)[0]
        return next(islice(accelerate(dictionary, rule, x), ITERATIONS, None))


def _pieces(dictionary: Dictionary, x: Tensor) -> Tensor:
    """Every part of the inputs that one atom covers, shaped like atoms."""
    if not isinstance(dictionary, Convolution):
        return x
    shape = dictionary.weight.shape[1:]
    patches = functional.unfold(x, tuple(shape[1:]), padding=dictionary.padding, stride=dictionary.stride)
    return patches.mT.reshape(-1, *shape)


def _draw(chances: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Up to `count` different rows, drawn in proportion to their chances (Efraimidis and Spirakis 2006)."""
    keys = chances / torch.from_numpy(random.exponential(size=len(chances))).to(chances)
    return keys.topk(min(count, int(chances.count_nonzero()))).indices
