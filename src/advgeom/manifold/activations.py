"""Running a model so that its layers' activations land in rows of matrices."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from advgeom.manifold.kept import Kept, keep
from advgeom.manifold.reference import Reference
from advgeom.models.borrowing import owner
from advgeom.models.classifier import OpenClassifier
from advgeom.models.layers import Layer, visit
from advgeom.models.optimised_copy import optimised_copy, prefers_channels_last
from advgeom.runtime.hashing import digest, installation
from advgeom.runtime.runner import Job, Runner

Take = Callable[[Tensor], Tensor]  # indices -> inputs
# In multiplications: a value that is worth a trip to the disk, a pass that is, and one chunk of a pass.
DEAR_VALUE, DEAR_PASS, CHUNK_COST = 1000, 10**11, 3 * 10**11


def width(layer: Layer) -> int:
    return math.prod(layer.shape)


class Activations:
    """Fills matrices with activations. Every row of one layer has its features in the same order."""

    def __init__(
        self, net: OpenClassifier, reference: Reference, layers: Sequence[Layer], dtype: torch.dtype
    ) -> None:
        self.net, self.reference, self.dtype = net, reference, dtype
        self.fast = optimised_copy(net, layers)
        self.turned = self.fast is not net and prefers_channels_last(net)
        self.key = reference.key, dtype, self.fast is net, net.batch_size
        self.costs = self._costs(layers)
        self.kept: dict[Layer, Kept] = {}

    def chunks(
        self, work: Callable[[Any], Any], parts: Sequence[Any], *key: Any, title: str
    ) -> Iterator[Any]:
        """`Runner.map` for this model and these references."""
        job = Job(title=title, parts=parts, compute=work, key=lambda: (self.net.fingerprint, self.key, key))
        return Runner.current().map(job)

    def keep(self, room: int) -> None:
        """In a resumable run, put the dear layers on disk, in one pass that holds at most `room` values."""
        runner, n, costs = Runner.current(), len(self.reference.labels), self.costs
        if (
            not runner.activation_folder
            or n * max(costs.values()) < DEAR_PASS
            or self.net.device.type != "cpu"
        ):
            return
        if self.net.stochastic:  # a random model has no activations to keep
            return
        dear = [layer for layer, cost in costs.items() if cost >= DEAR_VALUE * width(layer)]
        dear.sort(key=lambda layer: width(layer) / costs[layer])
        name = digest(installation(), self.net.fingerprint, self.key)
        sizes = {layer: n * (width(layer) * self.dtype.itemsize + 4) for layer in dear}
        self.kept = keep(runner, {layer: (digest(name, layer), sizes[layer]) for layer in dear})
        step = min(CHUNK_COST // max(costs.values()), room // max(1, sum(map(width, dear))) // 4)
        step = max(1, step // self.net.batch_size) * self.net.batch_size

        def work(start: int) -> None:
            rows = torch.arange(start, min(n, start + step))
            self.references(rows, {k: torch.empty(len(rows), width(k), dtype=self.dtype) for k in self.kept})

        list(self.chunks(work, range(0, n, step), dear, title="Computing the references"))

    def references(self, rows: Tensor, outs: dict[Layer, Tensor], slots: Tensor | None = None) -> None:
        """`fill` for references, from the disk where they are kept."""
        take, n, places = self.reference.take, len(self.reference.labels), torch.arange(len(rows))
        if fresh := {layer: out for layer, out in outs.items() if layer not in self.kept}:
            self.fill(take, rows, fresh, slots, n)
        outs, places = (
            {k: out for k, out in outs.items() if k in self.kept},
            places if slots is None else slots,
        )
        missing = torch.zeros(len(rows), dtype=torch.bool)
        for layer, out in outs.items():
            missing |= self.kept[layer].read(rows, out, places)
        if missing.any():
            self.fill(take, rows[missing], outs, places[missing], n)
            for layer, out in outs.items():
                self.kept[layer].write(rows[missing], out, places[missing])

    def fill(
        self, take: Take, rows: Tensor, outs: dict[Layer, Tensor], slots: Tensor | None = None, pad: int = 0
    ) -> None:
        """Write the activations of take(rows) to each matrix: from its top, or to its rows `slots`.

        Short batches are padded, up to `pad` rows: their rounding would differ from that of whole ones.
        """

        def run(span: slice) -> None:
            def store(layer: Layer, value: Tensor) -> None:
                value = value.permute(0, 2, 3, 1) if self.turned and value.ndim == 4 else value
                out, value = outs[layer].view(-1, *value.shape[1:]), value[: span.stop - span.start]
                if slots is None:
                    out[span] = value
                else:
                    out.index_copy_(0, slots[span], value.to(out))

            x = take(rows[span])
            if len(x) < (whole := min(pad, self.net.batches.size)):
                x = x[torch.arange(whole) % len(x)]
            visit(self.fast.model, self.net.place(x), list(outs), store)

        list(self.net.batches.map(run, len(rows)))

    def _costs(self, layers: Sequence[Layer]) -> dict[Layer, int]:
        """Roughly the multiplications from an input to each layer. A timing would differ between runs."""
        spent, costs, sample = [1], dict[Layer, int](), self.net.sample

        def count(part: nn.Module, inputs: Any, output: Any) -> None:
            values = next((t.numel() for t in tree_leaves(output) if isinstance(t, Tensor)), 0) // len(sample)
            spent.extend(values * w.shape[1:].numel() for w in part.parameters(recurse=False) if w.ndim > 1)

        with ExitStack() as hooks:
            for part in owner(self.net.model).modules():
                if not isinstance(part, torch.jit.ScriptModule) and hasattr(part, "weight"):
                    hooks.enter_context(part.register_forward_hook(count))
            visit(self.net.model, sample.clone(), layers, lambda layer, _: costs.update({layer: sum(spent)}))
        return costs
