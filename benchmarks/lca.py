"""The LCA layer against two plain PyTorch loops: python benchmarks/lca.py DICTIONARY..."""

import sys

import torch
from lca_common import BATCHES, STEP, STEPS, dictionary, kept_bytes, row, seconds, with_gradient

import advgeom as ag


def compare(label, weight, threshold, x):
    lateral = weight @ weight.T - torch.eye(len(weight))  # built once, outside the timing

    def dense(x):
        drive = x @ weight.T
        u = torch.zeros_like(drive)
        for _ in range(STEPS):
            u = u + STEP * (drive - (u - threshold).relu() @ lateral - u)
        return (u - threshold).relu()

    def thin(x):
        u = x.new_zeros(len(x), len(weight))
        for _ in range(STEPS):
            code = (u - threshold).relu()
            u = u + STEP * ((x - code @ weight) @ weight.T + code - u)
        return (u - threshold).relu()

    ours = ag.LCA.from_weight(weight, threshold=threshold, steps=STEPS, step_size=STEP).requires_grad_(False)
    loops = [dense, thin][: 1 + (len(weight) > 2 * weight.shape[1])]
    for batch in BATCHES:
        cells = []
        for wrap in (lambda function: function, with_gradient):
            own, *others = (seconds(wrap(function), x, batch) for function in (ours, *loops))
            cells += [f"{batch / own:,.0f}", *(f"{other / own:.1f}x" for other in others), ""][:3]
        row(label, batch, *cells)
    error = (ours(x[:20]) - dense(x[:20])).abs().max()
    share = kept_bytes(dense, x[:20], weight, lateral) / kept_bytes(ours, x[:20])
    print(f"{label}: active {ours(x).ne(0).float().mean():.1%}, error {error:.0e}, memory 1/{share:.0f}")


if __name__ == "__main__":
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    row("dictionary", "batch", "inputs/s", "dense", "thin", "with gradient: inputs/s", "dense", "thin")
    for file in sys.argv[1:]:
        compare(*dictionary(file))
