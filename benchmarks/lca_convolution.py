"""ConvLCA against a plain PyTorch loop: python benchmarks/lca_convolution.py CASE...

Each case first learns its filters. The loop is timed in both memory layouts, and the faster counts.
"""

import sys
from functools import partial

import torch
from lca_common import BATCHES, held_out, kept_bytes, row, seconds, with_gradient
from torch.nn.functional import conv2d, conv_transpose2d

import advgeom as ag

CASES = {  # data, neurons, kernel size, stride, padding
    "mnist": ("mnist", 32, 5, 1, 2),
    "vanhateren": ("vanhateren", 128, 8, 4, 2),
    "cifar10": ("cifar10", 64, 8, 2, 3),
}
STEPS = 25  # the time of both sides is proportional to it


def compare(name, neurons, size, stride, padding):
    x = ag.data.natural_patches(n=2000, size=32) if name == "vanhateren" else held_out(name, 2000)
    x = x - x.mean((1, 2, 3), keepdim=True) if name == "cifar10" else x
    shape = {"kernel_size": size, "stride": stride, "padding": padding}
    ours = ag.learn_dictionary(x[1000:], neurons, batches=100, steps=STEPS, **shape).requires_grad_(False)
    ours.step_size, threshold = ours.stable_step(), ours.threshold

    def loop(x, layout=torch.contiguous_format):
        x, weight = (value.to(memory_format=layout, copy=True) for value in (x, ours.weight))
        u = torch.zeros_like(conv2d(x, weight, None, stride, padding))
        for _ in range(STEPS):
            code = (u - threshold).relu()
            residual = x - conv_transpose2d(code, weight, None, stride, padding)
            u = u + ours.step_size * (conv2d(residual, weight, None, stride, padding) + code - u)
        return (u - threshold).relu()

    label, last = (
        f"{name} {neurons} of {size}x{size}, stride {stride}",
        partial(loop, layout=torch.channels_last),
    )
    for batch in BATCHES:
        cells = []
        for wrap in (lambda function: function, with_gradient):
            own, *others = (seconds(wrap(function), x, batch) for function in (ours, loop, last))
            cells += [f"{batch / own:,.0f}", f"{min(others) / own:.1f}x"]
        row(label, batch, *cells)
    error, share = (
        (ours(x[:20]) - loop(x[:20])).abs().max(),
        kept_bytes(loop, x[:20]) / kept_bytes(ours, x[:20]),
    )
    print(
        f"{label}: active {ours(x[:100]).ne(0).float().mean():.1%}, error {error:.0e}, memory 1/{share:.0f}"
    )


if __name__ == "__main__":
    row("filters", "batch", "images/s", "loop", "with gradient: images/s", "loop")
    for case in sys.argv[1:] or CASES:
        compare(*CASES[case])
