"""Fine-tuning any classifier against a threat model, with defaults that suit its size and its data."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.run import AttackOptions
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, excerpt, subset
from advgeom.core.validation import require_count, require_given_counts, require_positive
from advgeom.models.borrowing import placement
from advgeom.runtime.runner import Runner
from advgeom.threat import ThreatModel
from advgeom.training.adversary import PGDAdversary, Trades, require_trainable, wrong_class_odds
from advgeom.training.loop import Schedule, cross_entropy, fit
from advgeom.training.selection import REVIEW_STEPS, HeldOut, Review, Selector
from advgeom.training.trainee import Trainee

# The attack's steps in each norm. The rounder or sparser the ball, the less of it one step can cross.
STEPS = {math.inf: 2, 2: 3, 1: 10}
TRADES_BETA = 6.0  # as Zhang et al. (2019) chose for their best robust accuracy
EPOCHS = 5
FEWEST_UPDATES = 1000  # A small data set gets more epochs, and smaller batches, to come near this.
MOST_EPOCHS = 50
SMALLEST_BATCH, USUAL_BATCH = 16, 64
# The peak learning rate is this over the root of the number of weights, so every model's update has about the
# same length. It gives 0.005 for a ResNet-20 and 0.0003 for a ViT-B.
UPDATE_LENGTH = 3.0
LARGEST_STEP_SIZE = 0.1
WEIGHT_DECAY = 0.01
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 500  # More would rank checkpoints better, but cost data and time.
REVIEW_SHARE = 0.08  # of the training's passes, which the reviews may add
FEWEST_REVIEWS, MOST_REVIEWS = 3, 10


@dataclass(frozen=True, kw_only=True)
class HardeningOptions:
    """The options of `harden` that say how to train. None is the default, which `settled` works out."""

    budget: float
    norm: float
    method: Literal["pgd", "trades"]
    epochs: int | None
    steps: int | None
    step_size: float | None
    batch_size: int | None
    beta: float | None
    held_out: int | None
    seed: int

    def __post_init__(self) -> None:
        require_trainable(self.budget, self.norm)
        require_given_counts(1, epochs=self.epochs, steps=self.steps, held_out=self.held_out)
        require_given_counts(1, batch_size=self.batch_size)
        require_count("seed", self.seed, 0)
        if self.method not in ("pgd", "trades"):
            raise AdvgeomError(f'method is {self.method!r}, but must be "pgd" or "trades".')
        if self.step_size is not None:
            require_positive("step_size", self.step_size)
        if self.beta is not None:
            require_positive("beta", self.beta)
            if self.method != "trades":
                raise AdvgeomError('beta weighs a term of TRADES. Pass method="trades", or leave beta out.')

    def settled(self, inputs: int, weights: int, workers: int) -> "HardeningOptions":
        """Fill in the defaults for a training set, a model and a team of these sizes."""
        held_out = self.held_out or min(MOST_HELD_OUT, math.ceil(HELD_OUT_SHARE * inputs))
        left = inputs - held_out
        if left < 2 * workers:
            raise AdvgeomError(
                f"Of {inputs} training inputs, {held_out} are held out, which leaves too few to train on. "
                "Give more training data, or lower held_out."
            )
        enough = math.ceil(FEWEST_UPDATES * (self.batch_size or USUAL_BATCH) / left)
        epochs = self.epochs or min(max(EPOCHS, enough), MOST_EPOCHS)
        suitable = min(epochs * left // FEWEST_UPDATES, USUAL_BATCH)
        batch_size = self.batch_size or max(SMALLEST_BATCH * workers, suitable)
        if batch_size < workers:
            raise AdvgeomError(
                f"A batch of {batch_size} cannot be shared by {workers} workers. Raise batch_size."
            )
        return replace(
            self,
            epochs=epochs,
            steps=self.steps or STEPS[self.norm],
            step_size=self.step_size or min(UPDATE_LENGTH / math.sqrt(weights), LARGEST_STEP_SIZE),
            batch_size=batch_size,
            beta=self.beta or (TRADES_BETA if self.method == "trades" else None),
            held_out=held_out,
        )


class Outcome(NamedTuple):
    """The settled options, and the reviews: before training, during it, and the best."""

    options: HardeningOptions
    before: Review
    reviews: list[Review]
    chosen: Review


class Hardening:
    """One run of adversarial fine-tuning.

    Parameters
    ----------
    trainee
        The network, which is trained in place.
    x, y
        The whole training set, of which a part is held out.
    valid
        The bounds and constraints of those inputs.
    options
        How to train.
    """

    def __init__(
        self,
        trainee: Trainee,
        x: Inputs,
        y: Tensor,
        valid: AttackOptions,
        options: HardeningOptions,
    ) -> None:
        weights = sum(weight.numel() for weight in trainee.parameters() if weight.requires_grad)
        self.team = Runner.current().team
        self.options = options = options.settled(len(y), weights, self.team.size if self.team else 1)
        assert (
            options.epochs and options.steps and options.step_size and options.batch_size and options.held_out
        )
        self.trainee = trainee
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(int(options.seed)))
        held, kept = order[: options.held_out], order[options.held_out :]
        self.x, self.y = subset(x, kept), y[kept]
        self.schedule = Schedule(
            epochs=options.epochs,
            step_size=options.step_size,
            optimiser="muon",
            batch_size=options.batch_size,
            weight_decay=WEIGHT_DECAY,
        )
        self.loss = Trades(options.beta) if options.beta else cross_entropy
        threat = _threat(excerpt(x).to(placement(trainee, x[:2])[1]), valid, options)
        inner = Trades.inner if options.beta else wrong_class_odds
        carried = len(kept) if options.epochs > 1 else 0
        self.adversary = PGDAdversary(threat[kept], options.steps, inner, carried, self.team)
        held_out = HeldOut(x[held].cpu(), y[held].cpu(), threat[held], valid.select(held, excerpt(x)))
        passes = options.epochs * len(kept) * (options.steps + 1)
        affordable = int(REVIEW_SHARE * passes / (len(held) * REVIEW_STEPS))
        reviews = min(max(FEWEST_REVIEWS, affordable), MOST_REVIEWS)
        self.selector = Selector(trainee, held_out, self.adversary, reviews)

    def run(self, checkpoint: Path | None) -> Outcome:
        """Train, and leave the best weights in the trainee."""
        before = self.selector.measure(0)
        with self.trainee.prepared(self.selector.held_out.x[:4]):
            fit(
                self.trainee,
                self.x,
                self.y,
                self.schedule,
                loss=self.loss,
                adversary=self.adversary,
                supervisor=self.selector,
                checkpoint=checkpoint,
                team=self.team,
                seed=self.options.seed,
            )
        self.selector.restore_best()
        return Outcome(self.options, before, self.selector.reviews, self.selector.best)


def _threat(x: Tensor, valid: AttackOptions, options: HardeningOptions) -> ThreatModel:
    """Build the threat model of the training set. It leaves out levels, which only weaken the attack."""
    return ThreatModel.of(
        x,
        norm=options.norm,
        budget=options.budget,
        bounds=valid.bounds,
        channel_axis=valid.channel_axis,
        constraints=valid.constraints,
    )
