"""An audit's trace: which layers, which references, how many neighbours, and which examples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial, Status
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import subset
from advgeom.core.validation import as_labels, require_count
from advgeom.data import Data
from advgeom.manifold import Trace, trace
from advgeom.models.blocks import default_layers
from advgeom.models.classifier import OpenClassifier
from advgeom.models.layers import list_layers
from advgeom.workflows.evaluation.plan import is_large

NEIGHBOURS = 100
LARGE_REFERENCES, LARGE_PER_CLASS = 2000, 20  # a large model's default is whichever gives more
LARGE_KEPT = {"images": 4, "controls": 16}


class Tracing:
    """Settled before the attacks start, so that a misspelt layer costs no time."""

    def __init__(
        self,
        net: OpenClassifier,
        data: Data,
        layers: str | Sequence[str] | None,
        references: int | None,
        k: int | None,
        notes: list[str],
    ) -> None:
        self.model, self.notes = net.model, notes
        self.x, self.y = data.x_train, as_labels(data.y_train, len(data.x_train), net.classes, "y_train")
        self.kept = LARGE_KEPT if is_large(net) else {}
        if references is None and is_large(net):
            references = max(LARGE_REFERENCES, LARGE_PER_CLASS * len(self.y.unique()))
        if references is not None and references < len(self.x):
            rows = torch.randperm(len(self.x))[:references].sort().values
            self.x, self.y = subset(self.x, rows), self.y[rows]
        self.sizes = self.y.bincount(minlength=net.classes).cpu()
        self.possible = k is not None or int(self.sizes.count_nonzero()) > 1
        if not self.possible:
            notes.append("The training inputs are all of one class, so nothing is traced.")
        if k is None:  # half of a smallish class, so that the ratio can reach both 0 and 1
            k = max(1, min(NEIGHBOURS, int(self.sizes[self.sizes > 0].double().quantile(0.25)) // 2))
        require_count("k", k)
        if self.possible and (second := int(self.sizes.topk(2).values[1])) < k:
            raise AdvgeomError(
                f"Tracing needs two classes with k = {k} training inputs each, but the second largest has "
                f"{second}. Lower --k, give more training data, or skip the trace with --references 0."
            )
        self.k, self.layers = k, layers
        try:
            found = (
                default_layers(net.model, net.sample)
                if layers is None
                else list_layers(net.model, net.sample, layers)
            )
            self.layers = [layer.name for layer in found]
        except AdvgeomError:
            if layers is not None:
                raise
            self.layers = ["input", "output"]
            notes.append("No layers can be seen inside this model, so only its input and output are traced.")

    def rivals(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        """Each input's likeliest wrong class with references, if the data covers only some classes.

        Left to itself, an attack on a subset of ImageNet ends in classes that cannot be traced.
        """
        if self.sizes.all() or not self.possible:
            return None
        self.notes.append(
            f"The data has {int(self.sizes.count_nonzero())} of the model's {len(self.sizes):,} classes, "
            "so the confident examples aim at the likeliest wrong class among those."
        )
        barred = (self.sizes < self.k) | (torch.arange(len(self.sizes)) == labels.cpu()[:, None])
        return logits.cpu().masked_fill(barred, -torch.inf).argmax(1)

    def run(self, sets: Mapping[str, Adversarial], **options: Any) -> dict[str, Trace]:
        """Trace all sets together, less the examples whose classes have under k references."""
        if not self.possible:
            return {}
        enough, usable, skipped = self.sizes >= self.k, {}, 0
        for name, adv in sets.items():
            able = enough[adv.predicted.cpu()] & (True if adv.labels is None else enough[adv.labels.cpu()])
            lost = adv.success & ~able.to(adv.status.device)
            skipped += int(lost.sum())
            if lost.any():  # as if the attack had failed there
                examples = adv.examples.index_put((lost,), adv.inputs[lost])
                adv = replace(adv, examples=examples, status=adv.status.masked_fill(lost, Status.NOT_FOUND))
            usable[name] = adv
        if skipped:
            self.notes.append(
                f"{skipped:,} examples are not traced, because their original or predicted class has fewer "
                f"than {self.k} training inputs."
            )
        options = self.kept | options
        paths = trace(self.model, usable, reference=(self.x, self.y), layers=self.layers, k=self.k, **options)
        return {name: path for name, path in paths.items() if path.traced.any()}
