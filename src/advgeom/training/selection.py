"""Reviewing a network on held-out inputs: keeping its best weights, and catching catastrophic overfitting."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks import APGD, Minimal
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.core.progress import console
from advgeom.core.storage import copied
from advgeom.models.borrowing import placement
from advgeom.models.classifier import open_classifier
from advgeom.runtime.runner import Runner
from advgeom.threat import ThreatModel
from advgeom.training.adversary import BUDGET_RAMP, PGDAdversary
from advgeom.training.checkpoints import Weights
from advgeom.training.loop import Batch
from advgeom.training.parallel import gathered, own_part
from advgeom.training.trainee import Trainee

REVIEW_STEPS = 20  # of APGD: ten times the training's attack, which is enough to rank checkpoints
# The training's own attack may leave this share of the inputs more than APGD does. Sound runs stay below it.
LARGEST_GAP = 0.25
FEWEST_MISSED = 5  # inputs that make a gap, so that a tiny held-out set raises no alarm by chance
MOST_STEPS = (
    32  # Doubling stops here. An attack that is still weak meets masked gradients, not too few steps.
)


@dataclass(frozen=True)
class Review:
    """What the held-out inputs showed at one point of a run.

    Attributes
    ----------
    done
        The share of the run that was over.
    steps
        The steps of the training's attack up to then.
    accuracy, robust_accuracy
        On the clean inputs, and under an attack that is far stronger than the training's.
    apparent_accuracy
        Under the training's own attack.
    overfitted
        Whether the two attacks differed so much that the network had learned to defeat only the weak one.
    one_class
        Whether the network gave all inputs the same class, although their labels differ.
    """

    done: float
    steps: int
    accuracy: float
    robust_accuracy: float
    apparent_accuracy: float
    overfitted: bool
    one_class: bool


@dataclass(frozen=True)
class HeldOut:
    """Training inputs that are not trained on, with their rules as a threat model and as attack options."""

    x: Tensor
    y: Tensor
    threat: ThreatModel
    options: AttackOptions


class Selector:
    """Keeps the weights with the best robust accuracy on held-out inputs (Rice et al. 2020).

    It also watches for catastrophic overfitting (Wong et al. 2020), in which a network learns to defeat the
    few steps that it is trained on and no others. The attack then gets twice the steps, and training goes on
    from the best weights so far.

    Parameters
    ----------
    network
        The module that is trained.
    held_out
        The inputs to measure on.
    adversary
        The training's attack.
    count
        The number of reviews, which are spread evenly between the end of the ramp and that of the run.
    """

    def __init__(self, network: Trainee, held_out: HeldOut, adversary: PGDAdversary, count: int) -> None:
        self.network = network
        self.held_out = held_out
        self.adversary = adversary
        self.count = count
        self.reviews: list[Review] = []
        self.best_weights: dict[str, Tensor] = {}

    @property
    def best(self) -> Review:
        """The review with the best robust accuracy. Among equals, it is the latest."""
        return max(reversed(self.reviews), key=lambda review: (not review.one_class, review.robust_accuracy))

    def is_due(self, step: int, steps: int) -> bool:
        """Say whether to review the network after `step` of all the `steps`."""
        spacing = (1 - BUDGET_RAMP) * steps / self.count
        return any(step == steps - int(earlier * spacing) for earlier in range(self.count))

    def review(self, done: float, optimiser: torch.optim.Optimizer) -> None:
        """Measure the network, keep its weights if they are the best, and step in if it has overfitted."""
        review = self.measure(done)
        self.reviews.append(review)
        console.print(
            f"{done:4.0%} of the training: {review.accuracy:.1%} clean and {review.robust_accuracy:.1%} "
            f"robust on {len(self.held_out.y)} held-out inputs"
        )
        if self.best is review:
            self.best_weights = copied(Weights(self.network).state_dict())
        if review.overfitted and done < 1 and self.adversary.steps < MOST_STEPS:
            self.adversary.steps = min(2 * self.adversary.steps, MOST_STEPS)
            self.restore_best()
            optimiser.state.clear()

    def restore_best(self) -> None:
        """Put the best weights into the network."""
        Weights(self.network).load_state_dict(self.best_weights)

    def measure(self, done: float) -> Review:
        """Attack the held-out inputs, of which each worker takes a part."""
        labels, team = self.held_out.y, self.adversary.team
        rows = own_part(torch.arange(len(labels)), team)
        # These attacks are neither saved nor shared, and an untrained network needs no warning about chance.
        with Runner().as_current(), warnings.catch_warnings(action="ignore"):
            predicted, survived_weak, survived = gathered(self._outcomes(rows), team).T
        right = predicted == labels
        apparent = right & survived_weak.bool()
        robust = apparent & survived.bool()
        missed = int((apparent & ~robust).sum())
        return Review(
            done=done,
            steps=self.adversary.steps,
            accuracy=_share(right),
            robust_accuracy=_share(robust),
            apparent_accuracy=_share(apparent),
            overfitted=missed >= max(FEWEST_MISSED, LARGEST_GAP * len(labels)),
            one_class=len(predicted.unique()) == 1 < len(labels.unique()),
        )

    def _outcomes(self, rows: Tensor) -> Tensor:
        """Return for each row its class, and whether it survives the training's attack and the strong one."""
        if not len(rows):
            return torch.zeros(0, 3, dtype=torch.long)
        held_out, threat = self.held_out, self.held_out.threat
        x, y = held_out.x[rows], held_out.y[rows]
        weak = PGDAdversary(threat, self.adversary.steps, self.adversary.inner)
        strong = Minimal(1) if threat.norm == 1 else APGD(threat.budget, steps=REVIEW_STEPS, norm=threat.norm)
        with open_classifier(self.network.judge(), x) as judge:
            perturbed = []
            for part in rows.split(judge.batch_size):
                inputs = held_out.x[part].to(*placement(self.network, x))
                batch = Batch(inputs, held_out.y[part].to(judge.device), part, 1, inputs)
                perturbed.append(weak.perturb(self.network.eval(), batch).cpu())
            found = PlannedAttack(judge, x, y, strong, held_out.options.select(rows, held_out.x)).run()
            survived = ~(found.success & threat.within(found.distance))
            return torch.stack([judge.predict(x), judge.predict(torch.cat(perturbed)) == y, survived], 1)

    def state_dict(self) -> dict[str, Any]:
        """Return the reviews so far, and the best weights."""
        return {"reviews": [asdict(review) for review in self.reviews], "best": self.best_weights}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """Go on from a state that `state_dict` returned."""
        self.reviews = [Review(**review) for review in state["reviews"]]
        self.best_weights = state["best"]


def _share(marked: Tensor) -> float:
    return int(marked.sum()) / len(marked)
