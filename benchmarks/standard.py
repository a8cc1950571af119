"""`Standard` beside AutoAttack's standard suite: robust accuracy and time."""

import math

import attack_cases as cases
from pyautoattack import AutoAttack

import advgeom as ag


def main():
    options = cases.parser(__doc__)
    options.add_argument("--budget", type=float, required=True)
    options.add_argument("--norm", choices=["Linf", "L2"], default="Linf")
    arguments = options.parse_args()
    model, x, y = cases.load(arguments)
    norm = math.inf if arguments.norm == "Linf" else 2
    suite = AutoAttack(model, norm=arguments.norm, eps=arguments.budget, seed=0)
    suite.verbose = False
    attacks = {
        "advgeom": lambda: ag.attack(model, x, y, ag.attacks.Standard(arguments.budget, norm=norm)).examples,
        "AutoAttack": lambda: suite.run_standard_evaluation(x, y)[0],
    }
    for name, attack in attacks.items():
        result = cases.run(attack, model, x, y, norm)
        robust = int((result.distance > arguments.budget * (1 + 1e-5)).sum())
        print(f"{name}: {robust} of {len(x)} robust, {result.seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
