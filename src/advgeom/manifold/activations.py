"""Running a model so that its layers' activations arrive as the rows of matrices."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from advgeom.manifold.activation_cache import CHECKSUM_BYTES, ActivationFile, ActivationTable
from advgeom.manifold.buffers import allocate
from advgeom.manifold.reference import Reference
from advgeom.models.batches import out_of_memory
from advgeom.models.borrowing import owner
from advgeom.models.classifier import OpenClassifier
from advgeom.models.layers import INPUT, Layer, first_tensor, visit
from advgeom.models.optimised_copy import optimised_copy, prefers_channels_last
from advgeom.runtime.hashing import digest, installation
from advgeom.runtime.runner import Runner

Matrices = dict[Layer, Tensor]  # for each layer, one row of activations per input
Store = Callable[[Layer, slice, Tensor], Any]  # takes a layer, a span of the inputs, and their rows there

# Costs are counted in multiplications, because a timing would differ between runs.
COSTLY_VALUE = 1000  # from this cost on, an activation is quicker to read from disk than to compute
COSTLY_PASS = 10**11  # a cheaper pass over all references is not worth any disk space
REPLAYED_ROWS = 4  # inputs of each kind that are run again to check saved work; more would slow every chunk
REPLAYED_FEATURES = 256  # a replayed layer is averaged down to this width, so that chunks stay small


def width(layer: Layer) -> int:
    """Return how many activations a layer has for one input."""
    return math.prod(layer.shape)


def total_width(layers: Sequence[Layer]) -> int:
    """Return how many activations these layers have together for one input."""
    return sum(map(width, layers))


def into(matrices: Matrices) -> Store:
    """Return a store that fills each layer's matrix from its top."""
    return lambda layer, span, values: matrices[layer][span].copy_(values)


def spread_sample(rows: Tensor) -> Tensor:
    """Pick the few evenly spread rows on which a replay checks the model."""
    return rows[:: max(1, math.ceil(len(rows) / REPLAYED_ROWS))]


class Activations:
    """Computes activations on the model's device. All rows of one layer have their features in one order.

    Attributes
    ----------
    costs
        Roughly how many multiplications lead from one input to each layer.
    saved
        The layers whose activations on the references are kept once they are computed.
    """

    def __init__(
        self,
        classifier: OpenClassifier,
        reference: Reference,
        layers: Sequence[Layer],
        dtype: torch.dtype,
        runner: Runner,
    ) -> None:
        self.classifier = classifier
        self.reference = reference
        self.device = classifier.device
        self.dtype = dtype
        self.runner = runner
        # Under constraints the input is measured by its coordinates, for which no model has to run.
        self.converted = [layer for layer in layers if layer.origin == INPUT and reference.space is not None]
        computed = [layer for layer in layers if layer not in self.converted]
        self.model = optimised_copy(classifier, computed).model
        self.optimised = self.model is not classifier.model
        self.channels_last = self.optimised and prefers_channels_last(classifier)
        self.costs = dict.fromkeys(self.converted, 1) | _count_multiplications(classifier, computed)
        self.saved: dict[Layer, ActivationFile | ActivationTable] = {}

    @cached_property
    def key(self) -> str:
        """A hash of everything that decides the references' activations, for the key of a job."""
        return digest(self.classifier.fingerprint, self.reference.key, self.dtype, self.optimised)

    def use_cache(self) -> None:
        """If work is reused between runs, keep the references' activations at the costly layers on disk."""
        reused = self.runner.store is not None and self.runner.store.cache is not None
        costly = len(self.reference) * max(self.costs.values()) >= COSTLY_PASS
        if reused and costly and self.device.type == "cpu" and not self.classifier.stochastic:
            self.saved |= self._open_files()

    def hold(self, layers: Sequence[Layer], room: int) -> None:
        """Keep the references' activations at the narrowest layers in memory, up to `room` values."""
        n = len(self.reference)
        for layer in sorted(layers, key=width):
            room -= n * width(layer)
            if room >= 0:
                table = torch.empty(n, width(layer), dtype=self.dtype, device=self.device)
                self.saved[layer] = ActivationTable(table)

    def replay(self, x: Tensor, layers: Sequence[Layer]) -> Tensor:
        """Run the user's own model on a few inputs, and return local means of each layer's activations.

        Saved work counts only while this result stays the same, which catches changes that no hash sees.
        """
        means: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

        def pool(layer: Layer, value: Tensor) -> None:
            rows = value.reshape(len(value), -1).cpu().to(self.dtype)
            means[layer].append(nn.functional.adaptive_avg_pool1d(rows, min(width(layer), REPLAYED_FEATURES)))

        for batch in x.split(self.classifier.batches.size):
            self._visit(self.classifier.model, batch, layers, pool)
        return torch.cat([torch.cat(parts) for parts in means.values()], 1)

    def compute(self, x: Tensor, layers: Sequence[Layer], store: Store) -> None:
        """Hand the activations of `x` to `store`, a batch at a time. The model may then overwrite them."""
        list(self.classifier.batches.map(lambda span: self._run(x[span], span, layers, store), len(x)))

    def compute_references(self, rows: Tensor, layers: Sequence[Layer], store: Store) -> None:
        """Do as `compute` does for the references with these indices, and read what is saved."""

        def store_and_write(layer: Layer, span: slice, values: Tensor) -> None:
            store(layer, span, values)
            if layer in self.saved:
                self.saved[layer].write(rows[span], values.to(self.dtype))

        def run(span: slice) -> None:
            missing = []
            for layer in layers:
                values = self.saved[layer].read(rows[span]) if layer in self.saved else None
                if values is None:
                    missing.append(layer)
                else:
                    store(layer, span, values)
            if not missing:
                return
            x = self.reference.take(rows[span])
            whole = min(len(self.reference), self.classifier.batches.size)
            if len(x) < whole:  # a short batch would round differently, and equal references would not tie
                x = x[torch.arange(whole) % len(x)]
            self._run(x, span, missing, store_and_write)

        list(self.classifier.batches.map(run, len(rows)))

    def slices(self, x: Tensor, layers: Sequence[Layer], room: int) -> Iterator[tuple[Layer, Tensor]]:
        """Yield the layers from last to first, each with the activations of all `x`.

        One pass holds `room` values. A layer that does not fit comes several times, with other features.
        """
        features = min(max(1, room // len(x)), total_width(layers))
        table = allocate(len(x) * features, self.dtype, self.device).view(len(x), features)
        end = 0
        starts = {}
        for layer in reversed(layers):
            starts[layer] = end
            end += width(layer)
        for first in range(0, end, features):
            yield from self._slice(x, {layer: start - first for layer, start in starts.items()}, table)

    def _slice(self, x: Tensor, starts: dict[Layer, int], table: Tensor) -> Iterator[tuple[Layer, Tensor]]:
        """Fill the table in one pass. A layer's first feature has the column `starts`, inside it or not."""
        parts = {at: table[:, max(0, start) : max(0, start + width(at))] for at, start in starts.items()}
        parts = {layer: part for layer, part in parts.items() if part.numel()}

        def store(layer: Layer, span: slice, values: Tensor) -> None:
            parts[layer][span].copy_(values.narrow(1, max(0, -starts[layer]), parts[layer].shape[1]))

        self.compute(x, list(parts), store)
        yield from parts.items()

    def _run(self, x: Tensor, span: slice, layers: Sequence[Layer], store: Store) -> None:
        """Make one pass, and hand on as many rows as `span` has."""

        def receive(layer: Layer, value: Tensor) -> None:
            if self.channels_last and value.ndim == 4:
                value = value.permute(0, 2, 3, 1)
            store(layer, span, value.reshape(len(x), -1)[: span.stop - span.start])

        self._visit_quickly(x, layers, receive)

    def _visit_quickly(self, x: Tensor, layers: Sequence[Layer], receive: Callable[..., None]) -> None:
        """Run the optimised copy. It was tried on few inputs, so if it raises, the model takes over."""
        if self.model is not self.classifier.model:
            try:
                return self._visit(self.model, x, layers, receive)
            except Exception as error:
                if out_of_memory(error):
                    raise
                self.model = self.classifier.model
        self._visit(self.model, x, layers, receive)

    def _visit(self, model: Any, x: Tensor, layers: Sequence[Layer], receive: Callable[..., None]) -> None:
        computed = [layer for layer in layers if layer not in self.converted]
        for layer in layers:
            if layer in self.converted and self.reference.space is not None:
                receive(layer, self.reference.space.coordinates(x))
        if computed:
            self.classifier.loan.restore_buffers()
            visit(model, self.classifier.place(x), computed, receive)

    def _open_files(self) -> dict[Layer, ActivationFile]:
        """Get a file for each costly layer that there is room for, those that save the most per byte first.

        A file outlives the chunks that filled it, so its own name includes a replay of the model.
        """
        n = len(self.reference)
        costly = [layer for layer, cost in self.costs.items() if cost >= COSTLY_VALUE * width(layer)]
        if not costly:
            return {}
        costly.sort(key=lambda layer: width(layer) / self.costs[layer])
        sample = self.reference.take(spread_sample(torch.arange(n)))
        names = {
            layer: digest(installation(), self.key, layer, self.replay(sample, [layer])) for layer in costly
        }
        sizes = {names[layer]: n * (width(layer) * self.dtype.itemsize + CHECKSUM_BYTES) for layer in costly}
        paths = self.runner.activation_files(sizes)
        return {
            layer: ActivationFile(paths[name], width(layer), self.dtype)
            for layer, name in names.items()
            if name in paths
        }


def _count_multiplications(classifier: OpenClassifier, layers: Sequence[Layer]) -> dict[Layer, int]:
    """Estimate the multiplications from one input to each layer, from the weights that run before it."""
    costs: dict[Layer, int] = {}
    spent = 1

    def count(part: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal spent
        value = first_tensor(output)
        per_value = sum(w.shape[1:].numel() for w in part.parameters(recurse=False) if w.ndim > 1)
        spent += 0 if value is None else value.numel() // len(classifier.sample) * per_value

    with ExitStack() as hooks:
        for part in owner(classifier.model).modules():
            if not isinstance(part, torch.jit.ScriptModule) and hasattr(part, "weight"):
                hooks.enter_context(part.register_forward_hook(count))
        visit(classifier.model, classifier.sample.clone(), layers, lambda at, _: costs.update({at: spent}))
    return costs
