"""The attacks that an audit can run, by name."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from advgeom.attacks import PGD, CarliniWagner, ElasticNet, GreedyPixel, Method, Minimal, Sweep
from advgeom.attacks.result import Adversarial
from advgeom.core.errors import AdvgeomError
from advgeom.threat.norms import NAMES, NORMS, channels

GROUPS = {"minimal": tuple(NORMS), "paper": ("pixel", "ead", "cw", "pgd")}
Choice = str | Method | Sequence[str | Method]


def choose_methods(choice: Choice, x: Tensor, effort: float) -> dict[str, Method]:
    """The first method in each norm is filed under the norm's name, and later ones under their own."""
    # Pócoš et al. sweep Linf in steps of 0.01, to 0.15 on MNIST and to 0.05 on CIFAR-10.
    span, stops = float(x.max() - x.min()), 5 if channels(tuple(x.shape[1:])) == 3 else 15
    known: dict[str, Method] = {
        **{name: Minimal(norm=norm, effort=effort) for name, norm in NORMS.items()},
        "pixel": GreedyPixel(),
        "ead": ElasticNet(),
        "cw": CarliniWagner(),
        "pgd": Sweep(PGD(0, keep="strongest"), tuple(span * i / 100 for i in range(1, stops + 1))),
    }
    entries = (
        choice.split(",") if isinstance(choice, str) else choice if isinstance(choice, Sequence) else [choice]
    )
    wanted: dict[Method, str] = {}
    for entry in entries:
        if isinstance(entry, Method):
            wanted.setdefault(entry, f"{type(entry).__name__.lower()}{len(wanted)}")
            continue
        for name in GROUPS.get(word := str(entry).strip(), (word,)):
            if name not in known:
                raise AdvgeomError(
                    f"There is no attack {name!r}. Choose from: {', '.join([*GROUPS, *known])}."
                )
            wanted.setdefault(known[name], f"minimal_{name}" if name in NORMS else name)
    if not wanted:
        raise AdvgeomError('The list of attacks is empty. Name at least one, such as "l2".')
    methods: dict[str, Method] = {}
    for method, name in wanted.items():
        methods[name if NAMES[method.measure] in methods else NAMES[method.measure]] = method
    return methods


def method_names(choice: Choice) -> list[str]:
    """The names under which an audit will file these attacks."""
    return list(choose_methods(choice, torch.eye(2), 1))


def share_examples(found: Mapping[str, Adversarial]) -> dict[str, Adversarial]:
    """Each `Minimal` result takes the examples of the others where those are smaller in its own norm."""
    minimal = {key: adv for key, adv in found.items() if adv.settings["method"] == Minimal.__name__}
    return {**found, **{key: adv.nearest(*minimal.values()) for key, adv in minimal.items()}}
