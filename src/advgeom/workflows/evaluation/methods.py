"""The attacks that an audit can run, by name."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from advgeom.attacks import PGD, CarliniWagner, ElasticNet, GreedyPixel, Method, Minimal, Sweep
from advgeom.core.errors import AdvgeomError
from advgeom.threat.norms import NAMES, NORMS, channels

GROUPS = {"minimal": tuple(NORMS), "paper": ("pixel", "ead", "cw", "pgd")}
# Pócoš et al. sweep Linf in steps of 1% of the data's range: 15 of them on MNIST, and 5 on CIFAR-10.
SWEEP_STEPS = 15
SWEEP_STEPS_IN_COLOUR = 5
Choice = str | Method | Sequence[str | Method]


def choose_methods(choice: Choice, x: Tensor, effort: float) -> dict[str, Method]:
    """Turn names, groups and methods into methods for inputs like `x`, under the names that results use.

    The first method in each norm gets the norm's name, and later ones keep their own.
    """
    known = _known_methods(x, effort)
    wanted: dict[Method, str] = {}
    for entry in _entries(choice):
        if isinstance(entry, Method):
            wanted.setdefault(entry, f"{type(entry).__name__.lower()}{len(wanted)}")
        elif entry in known:
            wanted.setdefault(known[entry], f"minimal_{entry}" if entry in NORMS else entry)
        else:
            raise AdvgeomError(f"There is no attack {entry!r}. Choose from: {', '.join([*GROUPS, *known])}.")
    if not wanted:
        raise AdvgeomError('The list of attacks is empty. Name at least one, such as "l2".')
    methods: dict[str, Method] = {}
    for method, name in wanted.items():
        norm = NAMES[method.measure]
        methods[name if norm in methods else norm] = method
    return methods


def method_names(choice: Choice) -> list[str]:
    """List the names under which an audit will report these attacks."""
    return list(choose_methods(choice, torch.eye(2), 1))


def evidence_methods(methods: Mapping[str, Method], effort: float) -> dict[str, Method]:
    """Choose a `Minimal` attack for each norm of `methods` that has none.

    Other methods stop at their budget or well past the boundary, so their distances overstate robustness.
    """
    covered = {method.measure for method in methods.values() if isinstance(method, Minimal)}
    return {
        f"minimal_{NAMES[method.measure]}": Minimal(method.measure, effort=effort)
        for method in methods.values()
        if method.measure not in covered
    }


def _known_methods(x: Tensor, effort: float) -> dict[str, Method]:
    span = float(x.max() - x.min())
    steps = SWEEP_STEPS_IN_COLOUR if channels(tuple(x.shape[1:])) == 3 else SWEEP_STEPS
    return {
        **{name: Minimal(norm=norm, effort=effort) for name, norm in NORMS.items()},
        "pixel": GreedyPixel(),
        "ead": ElasticNet(),
        "cw": CarliniWagner(),
        "pgd": Sweep(PGD(0, keep="strongest"), tuple(span * step / 100 for step in range(1, steps + 1))),
    }


def _entries(choice: Choice) -> Iterator[str | Method]:
    """Yield the methods and names in a choice, with each group replaced by its members."""
    if isinstance(choice, str):
        choice = choice.split(",")
    for entry in choice if isinstance(choice, Sequence) else [choice]:
        if isinstance(entry, Method):
            yield entry
        else:
            name = str(entry).strip()
            yield from GROUPS.get(name, [name])
