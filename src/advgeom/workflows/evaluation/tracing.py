"""A workflow's trace: which layers, which references, how many neighbours, and which examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial, Status
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Inputs, subset
from advgeom.data import Data
from advgeom.manifold import Entanglement, Trace, entanglement, trace
from advgeom.models.adapters import Adapter
from advgeom.models.blocks import default_layers
from advgeom.models.classifier import OpenClassifier
from advgeom.models.layers import list_layers
from advgeom.workflows.evaluation.plan import is_large
from advgeom.workflows.evaluation.setup import Setup

NEIGHBOURS = 100  # as in Pócoš et al.
LARGE_REFERENCES = 2000  # a large model's default number of references ...
LARGE_PER_CLASS = 20  # ... or this many for each class, if that is more
COSTLY_BYTES = 20 << 30  # of all references' activations, from which running them again for hulls is slow
HULLS_IF_COSTLY = 32  # rows of each set that are then projected; a report shows only their means
REFERENCES_PER_ENTANGLED = 8  # for a large model, so that the entanglement costs little beside the trace ...
FEWEST_ENTANGLED = 32  # ... but it gets at least this many references
ENDS = ["input", "output"]  # the layers that every model has


class Traced(NamedTuple):
    """The traces of some sets of examples by name, and sentences on what was left out."""

    traces: dict[str, Trace]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """The settings of a trace. They are settled before any attack, so that a misspelt layer costs no time.

    Attributes
    ----------
    classifier
        The model to trace through.
    x, y, rows
        The references, and their rows in the training set. Results name references by those rows.
    class_sizes
        How many references each of the model's classes has.
    k, layers, batch_size, seed
        As in `trace`.
    notes
        Sentences on what limits the trace.
    """

    classifier: OpenClassifier
    x: Inputs
    y: Tensor
    rows: Tensor
    class_sizes: Tensor
    k: int
    layers: list[str]
    batch_size: int | None
    seed: int
    notes: list[str]

    @staticmethod
    def of(classifier: OpenClassifier, setup: Setup, layers: str | Sequence[str] | None = None) -> "Tracing":
        """Choose the references, the number of neighbours and the layers that the user left open."""
        options = setup.options
        names = _layer_names(classifier, layers)
        is_network = classifier.access == "gradients" and classifier.read.has_scores
        is_opaque = names is None and (not is_network or isinstance(classifier.model, Adapter))
        x, y, rows = _draw_references(
            classifier, setup.data, 0 if is_opaque else options.references, options.seed
        )
        sizes = y.bincount(minlength=classifier.classes)
        k = options.k or (1 if is_opaque else default_neighbours(sizes))
        second_largest = int(sizes.topk(2).values[1])
        notes = []
        if is_opaque:
            notes.append("The model has no layers that can be seen, so nothing is traced.")
        elif options.k is None and not second_largest:
            notes.append("The training inputs are all of one class, so nothing is traced.")
        elif second_largest < k:
            raise AdvgeomError(
                f"Tracing needs two classes with k = {k} training inputs each, but the second largest has "
                f"{second_largest}. Lower --k, give more training data, or skip the trace with "
                "--references 0."
            )
        if names is None and not is_opaque:
            notes.append("No layers can be seen inside this model, so only its input and output are traced.")
        return Tracing(
            classifier=classifier,
            x=x,
            y=y,
            rows=rows,
            class_sizes=sizes,
            k=k,
            layers=names or ENDS,
            batch_size=setup.model_options.batch_size,
            seed=options.seed,
            notes=notes,
        )

    @property
    def possible(self) -> bool:
        """Whether the references have two classes between which examples can be traced."""
        return int(self.class_sizes.count_nonzero()) > 1

    @property
    def lacks_classes(self) -> bool:
        """Whether the trace is possible, but the references have only some of the model's classes."""
        return self.possible and not self.class_sizes.all()

    @property
    def hulls(self) -> int | None:
        """The most rows of each set that are projected onto hulls. None is all."""
        return HULLS_IF_COSTLY if len(self.y) * self.classifier.row_bytes >= COSTLY_BYTES else None

    def traceable_targets(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return each input's likeliest wrong class among those with enough references.

        Left to itself, an attack on a subset of ImageNet ends in classes that cannot be traced.
        """
        barred = (self.class_sizes < self.k) | (torch.arange(len(self.class_sizes)) == labels[:, None])
        return self.classifier.logits(x).masked_fill(barred, -torch.inf).argmax(1)

    def run(self, sets: Mapping[str, Adversarial], *, controls: int, images: int) -> Traced:
        """Trace all sets together, less the examples whose classes have under k references."""
        if not self.possible:
            return Traced({}, self.notes)
        usable = {name: self._without_rare_classes(adv) for name, adv in sets.items()}
        skipped = sum(int(sets[name].success.sum() - adv.success.sum()) for name, adv in usable.items())
        notes = list(self.notes)
        if skipped:
            notes.append(
                f"{skipped:,} examples are not traced, because their original or predicted class has fewer "
                f"than {self.k} training inputs."
            )
        if self.hulls is not None and any(len(adv.examples) > self.hulls for adv in usable.values()):
            notes.append(
                f"To save time, the trace's distances are measured on {self.hulls} random examples of each "
                "set. Its neighbours and crossings are those of all examples. advgeom.trace measures all."
            )
        traces = trace(
            self.classifier,
            usable,
            reference=(self.x, self.y),
            layers=self.layers,
            k=self.k,
            controls=controls,
            hulls=self.hulls,
            images=images,
            batch_size=self.batch_size,
            seed=self.seed,
        )
        kept = {name: path.renumbered(self.rows) for name, path in traces.items() if path.traced.any()}
        return Traced(kept, notes)

    def entangle(
        self, sets: Mapping[str, Adversarial], *, references: int, limit: int, maps: bool
    ) -> Entanglement:
        """Measure the sets' entanglement with the references, at the traced layers."""
        if is_large(self.classifier) and not maps:
            references = min(references, max(FEWEST_ENTANGLED, len(self.y) // REFERENCES_PER_ENTANGLED))
        found = entanglement(
            self.classifier,
            sets,
            reference=(self.x, self.y),
            layers=self.layers,
            references=references,
            limit=limit,
            maps=maps,
            batch_size=self.batch_size,
            seed=self.seed,
        )
        return found.renumbered(self.rows)

    def _without_rare_classes(self, adv: Adversarial) -> Adversarial:
        """Treat the examples that cannot be traced as if the attack had failed there."""
        enough = (self.class_sizes >= self.k).to(adv.predicted.device)
        traceable = enough[adv.predicted] & (True if adv.labels is None else enough[adv.labels])
        dropped = adv.success & ~traceable
        if not dropped.any():
            return adv
        examples = adv.examples.index_put((dropped,), adv.inputs[dropped])
        return replace(adv, examples=examples, status=adv.status.masked_fill(dropped, Status.NOT_FOUND))


def _draw_references(
    classifier: OpenClassifier, data: Data, wanted: int | None, seed: int
) -> tuple[Inputs, Tensor, Tensor]:
    """Return the references, their classes, and their rows in the training set."""
    labels = classifier.as_labels(data.y_train, len(data.x_train), "y_train").cpu()
    if wanted is None and is_large(classifier):
        wanted = max(LARGE_REFERENCES, LARGE_PER_CLASS * len(labels.unique()))
    if wanted is None or wanted >= len(labels):
        return data.x_train, labels, torch.arange(len(labels))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(int(seed)))
    rows = order[:wanted].sort().values
    return subset(data.x_train, rows), labels[rows], rows


def default_neighbours(class_sizes: Tensor) -> int:
    """Take half of a smallish class, so that the share of neighbours in a class can reach both 0 and 1."""
    lower_quartile = int(class_sizes[class_sizes > 0].double().quantile(0.25))
    return max(1, min(NEIGHBOURS, lower_quartile // 2))


def _layer_names(classifier: OpenClassifier, layers: str | Sequence[str] | None) -> list[str] | None:
    """List the layers that were asked for, or else the default ones. None means that none can be seen."""
    if isinstance(classifier.model, Adapter):
        if layers is not None:
            raise AdvgeomError("This model is no PyTorch module, so it has no layers. Leave out --layers.")
        return None
    if layers is not None:
        return [layer.name for layer in list_layers(classifier.model, classifier.sample, layers)]
    try:
        return [layer.name for layer in default_layers(classifier.model, classifier.sample)]
    except AdvgeomError:
        return None
