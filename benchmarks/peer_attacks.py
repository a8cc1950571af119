"""The attacks of adv-lib, Foolbox, ART and AutoAttack, each a function that returns examples."""

import math
from functools import partial

from adv_lib.attacks import carlini_wagner_l2, ddn, fmn, pdpgd, pgd_linf, sigma_zero
from adv_lib.attacks.auto_pgd import minimal_apgd
from torch import nn


def apgd_search(model, x, y, steps):
    """Ten halvings of the budget, which share the steps. It is told a range that just holds the answers."""
    widest = 0.25 if x.shape[1] == 1 else 2 / 255  # the search starts from twice this
    return minimal_apgd(model, x, y, math.inf, widest, binary_search_steps=10, n_iter=steps // 10)


MINIMAL = {  # adv-lib's best in each norm
    "l0": {"sigma-zero": lambda model, x, y, steps: sigma_zero(model, x, y, num_steps=steps)},
    "l1": {"PDPGD": lambda model, x, y, steps: pdpgd(model, x, y, norm=1, num_steps=steps)},
    "l2": {"DDN": lambda model, x, y, steps: ddn(model, x, y, steps=steps, levels=None)},
    "linf": {
        "FMN": lambda model, x, y, steps: fmn(model, x, y, math.inf, steps=steps, α_init=10),
        "APGD search": apgd_search,
    },
}


def foolbox(model, x, y, name, *arguments, epsilons=None, **options):
    import foolbox

    attack, boxed = getattr(foolbox.attacks, name)(*arguments, **options), foolbox.PyTorchModel(model, (0, 1))
    return lambda: attack(boxed, x, y, epsilons=epsilons)[1]


def art(model, x, y, name, **options):
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1))
    attack = getattr(evasion, name)(wrapped, batch_size=len(x), verbose=False, **options)
    return lambda: attack.generate(x.numpy(), y.numpy())


def penalties(kind, model, x, y):
    """At shortened and at usual lengths (searches x steps), with constants and rates that suit the data."""
    first, rate = (0.01, 0.005) if x.shape[1] == 3 else (1.0, 0.1)
    short = {"binary_search_steps": 3, "max_iter": 10}
    if kind == "ElasticNet":
        fool = partial(foolbox, model, x, y, "EADAttack", regularization=0.01, decision_rule="L1")
        return {
            "Foolbox 5x100": fool(5, 100, initial_const=first),
            "Foolbox 9x200": fool(9, 200),
            "ART 3x10": art(model, x, y, kind, **short, beta=0.01, initial_const=first, decision_rule="L1"),
        }
    fool = partial(foolbox, model, x, y, "L2CarliniWagnerAttack", stepsize=rate)
    lengths = {"binary_search_steps": 5, "max_iterations": 100}
    return {
        "Foolbox 3x50": fool(3, 50, initial_const=first),
        "Foolbox 6x100": fool(6, 100, initial_const=first),
        "Foolbox 9x200": fool(9, 200),
        "adv-lib 5x100": partial(
            carlini_wagner_l2, model, x, y, **lengths, initial_const=first, learning_rate=rate
        ),
        "ART 3x10": art(
            model, x, y, "CarliniL2Method", **short, initial_const=10 * first, learning_rate=rate
        ),
    }


def pgd(model, x, y, budget):
    size = 2.5 * budget / 40
    return {
        "adv-lib": partial(pgd_linf, model, x, y, budget, steps=40, absolute_step_size=size),
        "Foolbox": foolbox(model, x, y, "LinfPGD", abs_stepsize=size, steps=40, epsilons=budget),
        "ART": art(
            model, x, y, "ProjectedGradientDescent", eps=budget, eps_step=size, max_iter=40, num_random_init=1
        ),
    }


def auto_attack(model, x, y, budget, norm):
    from pyautoattack import AutoAttack

    suite = AutoAttack(model, norm="L2" if norm == 2 else "Linf", eps=budget, seed=0)
    suite.verbose = False
    return lambda: suite.run_standard_evaluation(x, y)[0]
