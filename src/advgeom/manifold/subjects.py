"""What gets traced: the sets of examples that a user passes, and their controls."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, as_labels
from advgeom.models.classifier import OpenClassifier
from advgeom.models.outputs import decide
from advgeom.threat.norms import channels


@dataclass(frozen=True)
class Subjects:
    """A set of n examples, on the CPU, of which those in `rows` are traced."""

    labels: Tensor | None  # (n,)
    predicted: Tensor  # (n,)
    rows: Tensor  # (m,) ascending
    examples: Tensor  # (m, ...)
    clean: Tensor | None  # (m, ...)

    @property
    def pairs(self) -> Tensor:
        """(m, 2): the original class, or -1 for none, and the predicted class."""
        original = torch.full_like(self.predicted, -1) if self.labels is None else self.labels
        return torch.stack([original, self.predicted], 1)[self.rows]

    def controls(self, limit: int | None, seed: int) -> dict[str, "Subjects"]:
        """The clean inputs, and those plus noise, for at most `limit` rows drawn at random."""
        if self.clean is None or limit == 0:
            return {}
        generator = torch.Generator().manual_seed(seed)
        kept = torch.randperm(len(self.rows), generator=generator)[:limit].sort().values
        clean = self.clean[kept]
        noisy = scramble(clean, self.examples[kept], generator) if len(kept) else clean
        sets = {"clean": clean, "noise": noisy}
        return {name: replace(self, rows=self.rows[kept], examples=x, clean=None) for name, x in sets.items()}

    def shown(self, limit: int | None) -> Tensor:
        """Positions of at most `limit` examples, taken from each class pair in turn, commonest first."""
        pair = self.pairs.unique(dim=0, return_inverse=True)[1]
        counts, by_pair = pair.bincount(), pair.argsort(stable=True)
        turn = torch.arange(len(pair)) - (counts.cumsum(0) - counts)[pair[by_pair]]
        return by_pair[(turn * (len(pair) + 1) - counts[pair[by_pair]]).argsort(stable=True)][:limit]


def gather(net: OpenClassifier, value: Any, labels: Any, clean: Any, rubbish: bool) -> Subjects:
    """Classify a set of examples afresh, and pick the rows to trace."""
    found = None
    if isinstance(value, Adversarial):
        if labels is not None or clean is not None or rubbish:
            raise AdvgeomError(
                "An attack's result holds its labels and inputs. Leave out labels=, clean= and rubbish=."
            )
        value, labels, clean, found = value.examples, value.labels, value.inputs, value.success.cpu()
    elif rubbish != (labels is None):
        raise AdvgeomError(
            "Examples need either labels= with their original classes, or rubbish=True if they have none."
        )
    examples = _like(net, value, "examples")
    predicted = decide(net.logits(examples))
    if labels is None:
        traced, clean = torch.ones(len(examples), dtype=torch.bool) if found is None else found, None
    else:
        labels = as_labels(labels, len(examples), net.classes, "labels").to("cpu", copy=True)
        traced = predicted != labels
    rows = (traced & (predicted >= 0)).nonzero()[:, 0]
    if clean is not None and len(clean := _like(net, clean, "clean")) != len(examples):
        raise AdvgeomError(
            f"There are {len(examples)} examples and {len(clean)} clean inputs. Pass one for each."
        )
    return Subjects(labels, predicted, rows, examples[rows], None if clean is None else clean[rows])


def scramble(clean: Tensor, examples: Tensor, generator: torch.Generator) -> Tensor:
    """`clean` plus its perturbation with the pixels shuffled and the signs drawn at random.

    That keeps all four norms. A sign is turned where the value would leave the range that the inputs
    and examples span, and only a change that fits in neither direction is cut short.
    """
    n, depth = len(clean), channels(tuple(clean.shape[1:]))
    change = (examples - clean).reshape(n, depth, -1)
    places = torch.rand(n, 1, change.shape[2], generator=generator).argsort(2).expand_as(change)
    size = change.gather(2, places).reshape(clean.shape).abs()
    low, high = torch.cat([clean, examples]).aminmax()
    up, down = size.minimum(high - clean), size.minimum(clean - low)
    heads = torch.rand(clean.shape, generator=generator) < 0.5
    return clean + up.where((up > down) | ((up == down) & heads), -down)


def _like(net: OpenClassifier, value: Any, name: str) -> Tensor:
    x = as_inputs(value, name).cpu()
    if x.shape[1:] != net.sample.shape[1:]:
        raise AdvgeomError(
            f"{name} has rows of shape {tuple(x.shape[1:])}, the reference {tuple(net.sample.shape[1:])}. "
            "Pass both as the model takes them."
        )
    return x
