"""Running a model so that its layers' activations land in the rows of matrices."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from advgeom.manifold.activation_cache import CHECKSUM_BYTES, ActivationFile
from advgeom.manifold.reference import Reference
from advgeom.models.batches import out_of_memory
from advgeom.models.borrowing import owner
from advgeom.models.classifier import OpenClassifier
from advgeom.models.layers import INPUT, Layer, first_tensor, visit
from advgeom.models.optimised_copy import optimised_copy, prefers_channels_last
from advgeom.runtime.hashing import digest, installation
from advgeom.runtime.runner import Job, Runner

Take = Callable[[Tensor], Tensor]  # returns the inputs with these indices
Matrices = dict[Layer, Tensor]  # for each layer, one row of activations per input

# Costs are counted in multiplications, because a timing would differ between runs.
COSTLY_VALUE = 1000  # from this cost on, an activation is quicker to read from disk than to compute
COSTLY_PASS = 10**11  # a cheaper pass over all references is not worth any disk space
CHUNK_COST = 3 * 10**11  # the work in one chunk, which is the most that a killed run loses
CACHING_SHARE = 4  # filling the cache takes one part in this many of the trace's memory
REPLAYED_ROWS = 4  # inputs of each kind that are run again to check saved work; more would slow every chunk
REPLAYED_FEATURES = 256  # a replayed layer is averaged down to this width, so that chunks stay small


def width(layer: Layer) -> int:
    """Return how many activations a layer has for one input."""
    return math.prod(layer.shape)


def spread_sample(rows: Tensor) -> Tensor:
    """Pick the few evenly spread rows on which a replay checks the model."""
    return rows[:: max(1, math.ceil(len(rows) / REPLAYED_ROWS))]


class Activations:
    """Fills matrices on the CPU with activations. All rows of one layer have their features in one order.

    Attributes
    ----------
    costs
        Roughly how many multiplications lead from one input to each layer.
    files
        The layers whose activations on the references are cached on disk.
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
        self.dtype = dtype
        self.runner = runner
        # Under constraints the input is measured by its coordinates, for which no model has to run.
        self.converted = [layer for layer in layers if layer.origin == INPUT and reference.space is not None]
        computed = [layer for layer in layers if layer not in self.converted]
        self.model = optimised_copy(classifier, computed).model
        self.optimised = self.model is not classifier.model
        self.channels_last = self.optimised and prefers_channels_last(classifier)
        self.costs = dict.fromkeys(self.converted, 1) | _count_multiplications(classifier, computed)
        self.files: dict[Layer, ActivationFile] = {}

    @cached_property
    def key(self) -> str:
        """A hash of everything that decides the references' activations, for the key of a job."""
        return digest(self.classifier.fingerprint, self.reference.key, self.dtype, self.optimised)

    def cache_costly_layers(self, room: int) -> None:
        """In a resumable run, write the costly layers to disk, holding at most `room` values at a time."""
        n = len(self.reference)
        deepest_cost = max(self.costs.values())
        worthwhile = n * deepest_cost >= COSTLY_PASS and self.classifier.device.type == "cpu"
        if not (self.runner.activation_folder and worthwhile) or self.classifier.stochastic:
            return
        self.files = self._open_files()
        if not self.files:
            return
        layers = list(self.files)
        step = min(CHUNK_COST // deepest_cost, room // sum(map(width, layers)) // CACHING_SHARE)
        step = max(1, step // self.classifier.batch_size) * self.classifier.batch_size

        def compute(rows: Tensor) -> None:
            matrices = {layer: torch.empty(len(rows), width(layer), dtype=self.dtype) for layer in layers}
            self.fill_references(rows, matrices)

        job = Job(
            title="Computing the references",
            parts=torch.arange(n).split(step),
            compute=compute,
            key=lambda: (self.key, layers),
            replay=lambda rows, _: self.replay(self.reference.take(spread_sample(rows)), layers),
        )
        list(self.runner.map(job))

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

    def fill_references(self, rows: Tensor, matrices: Matrices, slots: Tensor | None = None) -> None:
        """Write the activations of these references as `fill` does, reading cached layers from disk."""
        take = self.reference.take
        n = len(self.reference)
        cached = {layer: out for layer, out in matrices.items() if layer in self.files}
        uncached = {layer: out for layer, out in matrices.items() if layer not in self.files}
        if uncached:
            self.fill(take, rows, uncached, slots, n)
        slots = torch.arange(len(rows)) if slots is None else slots
        missing = torch.zeros(len(rows), dtype=torch.bool)
        for layer, out in cached.items():
            missing |= self.files[layer].read(rows, out, slots)
        if missing.any():
            self.fill(take, rows[missing], cached, slots[missing], n)
            for layer, out in cached.items():
                self.files[layer].write(rows[missing], out, slots[missing])

    def fill(
        self, take: Take, rows: Tensor, matrices: Matrices, slots: Tensor | None = None, pad: int = 0
    ) -> None:
        """Write the activations of `take(rows)` to each matrix: from its top, or to its rows `slots`.

        Short batches are padded, up to `pad` rows, because they would round differently from whole ones.
        """

        def run(span: slice) -> None:
            def store(layer: Layer, value: Tensor) -> None:
                value = value[: span.stop - span.start]
                if self.channels_last and value.ndim == 4:
                    value = value.permute(0, 2, 3, 1)
                out = matrices[layer].view(-1, *value.shape[1:])
                if slots is None:
                    out[span].copy_(value)
                else:
                    out.index_copy_(0, slots[span], value.to(out))

            x = take(rows[span])
            whole = min(pad, self.classifier.batches.size)
            if len(x) < whole:
                x = x[torch.arange(whole) % len(x)]
            self._visit_quickly(x, list(matrices), store)

        list(self.classifier.batches.map(run, len(rows)))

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
        return {layer: ActivationFile(paths[name]) for layer, name in names.items() if name in paths}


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
