"""The equilibrium against SPAMS's lasso: python benchmarks/lca_equilibrium.py DICTIONARY...

SPAMS is timed in two ways, and the faster counts: given the atoms, and given a ready Gram matrix.
"""

import sys

import numpy as np
import spams
import torch
from lca_common import BATCHES, dictionary, judge, row, seconds

import advgeom as ag


def compare(label, weight, threshold, x):
    atoms, gram = np.asfortranarray(weight.T), np.asfortranarray(weight @ weight.T)
    options = {"lambda1": threshold, "pos": True, "numThreads": torch.get_num_threads()}

    def plain(x):
        return spams.lasso(x.numpy().T, D=atoms, **options)

    def prepared(x):
        return spams.lasso(x.numpy().T, Q=gram, q=(x @ weight.T).numpy().T, **options)

    ours = ag.LCA.from_weight(weight, threshold=threshold, steps=None).requires_grad_(False)
    gaps = []
    for code in (ours(x[:100]), prepared(x[:100]).toarray().T):
        energy, gap = judge(x[:100], weight, code, threshold)
        gaps.append(f"{np.median(gap / energy):.0e}, {np.max(gap / energy):.0e}")
    times = [[seconds(function, x, batch, 0.3) for function in (ours, plain, prepared)] for batch in BATCHES]
    cells = [
        f"{n / own:,.0f} ({min(peer) / own:.1f}x)" for n, (own, *peer) in zip(BATCHES, times, strict=True)
    ]
    row(label, *cells, *gaps)


if __name__ == "__main__":
    row("dictionary", *(f"batch {n}" for n in BATCHES), "gap / energy: median, largest", "SPAMS's")
    for file in sys.argv[1:]:
        compare(*dictionary(file))
