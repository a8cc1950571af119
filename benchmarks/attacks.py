"""The paper's attacks beside adv-lib, Foolbox and ART. Prints one line per run."""

import math
from functools import partial

import attack_cases as cases
import foolbox
import torch
from adv_lib.attacks import carlini_wagner_l2, pgd_linf
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier

import advgeom as ag


def contests(model, x, y, budget):
    """For each attack: its norm, ours, and the peers at usual and at shortened, tuned settings."""
    boxed = foolbox.PyTorchModel(model, (0, 1))
    wrapped = PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1))
    size, colour = 2.5 * budget / 40, x.shape[1] > 1

    def fool(kind, *arguments, epsilons=None, **options):
        return lambda: kind(*arguments, **options)(boxed, x, y, epsilons=epsilons)[1]

    def art(kind, **options):
        return lambda: kind(wrapped, batch_size=len(x), verbose=False, **options).generate(
            x.numpy(), y.numpy()
        )

    first, rate = (0.01, 0.005) if colour else (1.0, 0.1)
    wagner, elastic = foolbox.attacks.L2CarliniWagnerAttack, foolbox.attacks.EADAttack
    return {
        "cw": (
            ag.attacks.CarliniWagner(),
            {
                "adv-lib 5x100": partial(
                    carlini_wagner_l2,
                    model,
                    x,
                    y,
                    binary_search_steps=5,
                    max_iterations=100,
                    initial_const=first,
                    learning_rate=rate,
                ),
                "Foolbox 3x50": fool(wagner, 3, 50, stepsize=rate, initial_const=first),
                "Foolbox 6x100": fool(wagner, 6, 100, stepsize=rate, initial_const=first),
                "Foolbox 9x200": fool(wagner, 9, 200, stepsize=rate),
                "ART 3x10": art(
                    evasion.CarliniL2Method,
                    binary_search_steps=3,
                    max_iter=10,
                    initial_const=10 * first,
                    learning_rate=rate,
                ),
            },
        ),
        "ead": (
            ag.attacks.ElasticNet(),
            {
                "Foolbox 5x100": fool(
                    elastic, 5, 100, regularization=0.01, initial_const=first, decision_rule="L1"
                ),
                "Foolbox 9x200": fool(elastic, 9, 200, regularization=0.01, decision_rule="L1"),
                "ART 3x10": art(
                    evasion.ElasticNet,
                    binary_search_steps=3,
                    max_iter=10,
                    beta=0.01,
                    initial_const=first,
                    decision_rule="L1",
                ),
            },
        ),
        "pgd": (
            ag.attacks.PGD(budget, steps=40, keep="strongest"),
            {
                "adv-lib": partial(pgd_linf, model, x, y, budget, steps=40, absolute_step_size=size),
                "Foolbox": fool(foolbox.attacks.LinfPGD, abs_stepsize=size, steps=40, epsilons=budget),
                "ART": art(
                    evasion.ProjectedGradientDescent,
                    eps=budget,
                    eps_step=size,
                    max_iter=40,
                    num_random_init=1,
                ),
            },
        ),
    }


def main():
    options = cases.parser(__doc__)
    options.add_argument("--attacks", nargs="+", default=["cw", "ead", "pgd"])
    options.add_argument("--budget", type=float, default=0.1)
    arguments = options.parse_args()
    model, x, y = cases.load(arguments)
    for name in arguments.attacks:
        method, peers = contests(model, x, y, arguments.budget)[name]
        ag.attack(model, x[:4], y[:4], method)  # loads the compiled kernel
        ours = cases.run(lambda m=method: ag.attack(model, x, y, m).examples, model, x, y, method.norm)
        print(name, "advgeom", cases.describe(ours))
        for peer, attack in peers.items():
            theirs = cases.run(attack, model, x, y, method.norm)
            distance = (
                ""
                if method.norm == math.inf
                else f", our distance {cases.relative(ours, theirs):.3f} of theirs"
            )
            print(
                name,
                peer,
                cases.describe(theirs),
                f"{theirs.seconds / ours.seconds:.1f}x{distance}",
                flush=True,
            )


if __name__ == "__main__":
    main()
