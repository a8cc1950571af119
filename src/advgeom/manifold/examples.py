"""The sets of examples that get traced, and their controls."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, as_labels
from advgeom.models.classifier import OpenClassifier
from advgeom.threat.norms import find_channel_axis


@dataclass(frozen=True)
class ExampleSet:
    """A set of n examples on the CPU, of which m are traced.

    Attributes
    ----------
    labels, predicted
        The original and the predicted class of all n. Rubbish has no labels.
    rows
        The indices of the m traced examples, in ascending order.
    examples, clean
        The m traced examples, and their clean inputs if those are known.
    """

    labels: Tensor | None
    predicted: Tensor
    rows: Tensor
    examples: Tensor
    clean: Tensor | None

    @property
    def pairs(self) -> Tensor:
        """Each traced example's original class, or -1 for none, and its predicted class, as (m, 2)."""
        original = torch.full_like(self.predicted, -1) if self.labels is None else self.labels
        return torch.stack([original, self.predicted], 1)[self.rows]

    @property
    def unperturbed(self) -> Tensor:
        """Which of the n examples are traced and known to equal their clean input."""
        mask = torch.zeros(len(self.predicted), dtype=torch.bool)
        if self.clean is not None:
            mask[self.rows] = (self.examples == self.clean).flatten(1).all(1)
        return mask

    def controls(self, limit: int | None, seed: int) -> dict[str, "ExampleSet"]:
        """Return the clean inputs, and those plus noise, for at most `limit` rows drawn at random."""
        if self.clean is None or limit == 0:
            return {}
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randperm(len(self.rows), generator=generator)[:limit].sort().values
        clean = self.clean[drawn]
        noisy = scramble(clean, self.examples[drawn], generator) if len(drawn) else clean
        sets = {"clean": clean, "noise": noisy}
        return {
            name: replace(self, rows=self.rows[drawn], examples=x, clean=None) for name, x in sets.items()
        }

    def shown(self, limit: int | None) -> Tensor:
        """Pick at most `limit` of the m examples, from each class pair in turn, commonest pair first."""
        pair = self.pairs.unique(dim=0, return_inverse=True)[1]
        counts = pair.bincount()
        pair, by_pair = pair.sort(stable=True)
        turn = torch.arange(len(pair)) - (counts.cumsum(0) - counts)[pair]
        return by_pair[(turn * (len(pair) + 1) - counts[pair]).argsort(stable=True)][:limit]


def example_set(classifier: OpenClassifier, value: Any, labels: Any, clean: Any, rubbish: bool) -> ExampleSet:
    """Classify a set of examples afresh, and pick those to trace. The arguments are those of `trace`."""
    succeeded = None
    if isinstance(value, Adversarial):
        if labels is not None or clean is not None or rubbish:
            raise AdvgeomError(
                "An attack's result holds its labels and inputs. Leave out labels=, clean= and rubbish=."
            )
        succeeded = value.success.cpu()
        labels = value.labels
        clean = value.inputs
        value = value.examples
    elif rubbish != (labels is None):
        raise AdvgeomError(
            "Examples need either labels= with their original classes, or rubbish=True if they have none."
        )
    examples = _as_model_inputs(classifier, value, "examples")
    predicted = classifier.predict(examples)
    if labels is None:
        traced = torch.ones(len(examples), dtype=torch.bool) if succeeded is None else succeeded
        clean = None
    else:
        labels = as_labels(labels, len(examples), classifier.classes, "labels").to("cpu", copy=True)
        traced = predicted != labels
    rows = (traced & (predicted >= 0)).nonzero()[:, 0]
    if clean is not None:
        clean = _as_model_inputs(classifier, clean, "clean")
        if len(clean) != len(examples):
            raise AdvgeomError(
                f"There are {len(examples)} examples and {len(clean)} clean inputs. Pass one for each."
            )
    return ExampleSet(labels, predicted, rows, examples[rows], None if clean is None else clean[rows])


def scramble(clean: Tensor, examples: Tensor, generator: torch.Generator) -> Tensor:
    """Add to `clean` its perturbation, with the pixels shuffled and the signs drawn at random.

    That preserves all four norms. A sign is turned where the value would leave the range that the inputs
    and examples span, and only a step that fits in neither direction is cut short.
    """
    perturbation = examples - clean
    axis = find_channel_axis(tuple(clean.shape[1:]))
    channels_first = perturbation[:, None] if axis is None else perturbation.movedim(1 + axis, 1)
    pixels = channels_first.flatten(2)
    order = torch.rand(len(clean), 1, pixels.shape[2], generator=generator).argsort(2).expand_as(pixels)
    size = pixels.gather(2, order).reshape(channels_first.shape).abs()
    size = size[:, 0] if axis is None else size.movedim(1, 1 + axis)

    low, high = torch.cat([clean, examples]).aminmax()
    up = size.minimum(high - clean)
    down = size.minimum(clean - low)
    heads = torch.rand(clean.shape, generator=generator) < 0.5
    return clean + up.where((up > down) | ((up == down) & heads), -down)


def _as_model_inputs(classifier: OpenClassifier, value: Any, name: str) -> Tensor:
    """Check that a batch is shaped like the references, and bring it to the CPU."""
    x = as_inputs(value, name).cpu()
    expected = tuple(classifier.sample.shape[1:])
    if x.shape[1:] != expected:
        raise AdvgeomError(
            f"{name} has rows of shape {tuple(x.shape[1:])}, the reference {expected}. "
            "Pass both as the model takes them."
        )
    return x
