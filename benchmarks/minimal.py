"""`Minimal` beside adv-lib's best attack in each norm: mean distance against time. Prints JSON lines."""

import json
import math
from functools import partial
from pathlib import Path

import attack_cases as cases
from adv_lib.attacks import ddn, fmn, pdpgd, sigma_zero
from adv_lib.attacks.auto_pgd import minimal_apgd
from torch import nn

import advgeom as ag
from advgeom.core.norms import NORMS

STEPS, EFFORTS = (30, 100, 300, 1000), (0.03, 0.1, 0.2, 0.4, 1, 3)


def apgd_search(model, x, y, steps):
    """Ten halvings of the budget, which share the steps. It is told a range that just holds the answers."""
    widest = 0.25 if x.shape[1] == 1 else 2 / 255  # the search starts from twice this
    return minimal_apgd(model, x, y, math.inf, widest, binary_search_steps=10, n_iter=steps // 10)


PEERS = {
    "l0": {"sigma-zero": lambda model, x, y, steps: sigma_zero(model, x, y, num_steps=steps)},
    "l1": {"PDPGD": lambda model, x, y, steps: pdpgd(model, x, y, norm=1, num_steps=steps)},
    "l2": {"DDN": lambda model, x, y, steps: ddn(model, x, y, steps=steps, levels=None)},
    "linf": {
        "FMN": lambda model, x, y, steps: fmn(model, x, y, math.inf, steps=steps, α_init=10),
        "APGD search": apgd_search,
    },
}


def ours(model, x, y, norm, effort):
    if (
        norm == 0 and x.shape[1] > 1
    ):  # sigma-zero counts features, so show ours the channels as one gray image
        model, gray = (
            nn.Sequential(nn.Flatten(), nn.Unflatten(1, x.shape[1:]), model),
            x.flatten(1, 2)[:, None],
        )
        return ours(model, gray, y, norm, effort).view_as(x)
    return ag.attack(model, x, y, ag.attacks.Minimal(norm, effort=effort)).examples


def main():
    options = cases.parser(__doc__)
    options.add_argument("--norms", nargs="+", default=list(NORMS))
    arguments = options.parse_args()
    model, x, y = cases.load(arguments)
    for name in arguments.norms:
        norm, where = NORMS[name], {"model": Path(arguments.model).stem, "norm": name}
        ours(model, x, y, norm, 0.1)  # loads the compiled kernel
        mine = {e: cases.run(partial(ours, model, x, y, norm, e), model, x, y, norm) for e in EFFORTS}
        for effort, result in mine.items():
            print(json.dumps({**where, "attack": "Minimal", "setting": effort, **cases.describe(result)}))
        for peer, attack in PEERS[name].items():
            attack(model, x, y, 30)
            for steps in STEPS:
                theirs = cases.run(partial(attack, model, x, y, steps), model, x, y, norm)
                in_time = [cases.relative(r, theirs) for r in mine.values() if r.seconds <= theirs.seconds]
                verdict = {
                    "equal_time": round(min(in_time, default=math.nan), 4),
                    "default": round(cases.relative(mine[1], theirs), 4),
                    "speedup": round(theirs.seconds / mine[1].seconds, 1),
                }
                print(
                    json.dumps(
                        {**where, "attack": peer, "setting": steps, **cases.describe(theirs), **verdict}
                    ),
                    flush=True,
                )


if __name__ == "__main__":
    main()
