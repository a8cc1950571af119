"""The attacks that an audit can run, by name, and the strongest that a model's access allows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from advgeom.attacks import (
    PGD,
    CarliniWagner,
    DecisionBased,
    ElasticNet,
    GreedyPixel,
    Method,
    Minimal,
    Spatial,
    Standard,
    Sweep,
)
from advgeom.attacks.decision import decision_based_for
from advgeom.core.errors import AdvgeomError
from advgeom.models.classifier import OpenClassifier
from advgeom.threat.norms import NAMES, NORMS, channels
from advgeom.workflows.evaluation.without_gradients import BlackBox

GROUPS = {"minimal": tuple(NORMS), "paper": ("pixel", "ead", "cw", "pgd")}
# Pócoš et al. sweep Linf in steps of 1% of the data's range: 15 of them on MNIST, and 5 on CIFAR-10.
SWEEP_STEPS = 15
SWEEP_STEPS_IN_COLOUR = 5
DECISION_NORMS = ("l2", "linf")
DECISION_QUERIES = 1000  # per input and norm, at an effort of 1 ...
FEWEST_QUERIES = 100  # ... but enough to find a start and to follow its line to the boundary
SQUARE_STEPS = 1000  # per input that a budget leaves standing, at an effort of 1
NEAREST = Minimal, DecisionBased  # the methods that seek the nearest example, and do not stop at any other
Choice = str | Method | Sequence[str | Method]


@dataclass(frozen=True)
class Catalogue:
    """The attacks for one model and its data.

    Attributes
    ----------
    access
        What the model gives an attack: "gradients", "scores" or "labels".
    effort
        Scales the steps or queries of the minimal attacks.
    span
        The range of the inputs, in the units of the distances.
    colour
        Whether the inputs are colour images.
    queries
        The cap for each input in a search from labels.
    """

    access: str = "gradients"
    effort: float = 1
    span: float = 1
    colour: bool = False
    queries: int = DECISION_QUERIES

    @staticmethod
    def of(classifier: OpenClassifier, effort: float, span: float) -> "Catalogue":
        """Return the attacks for an open classifier."""
        colour = channels(tuple(classifier.sample.shape[1:])) == 3
        search = decision_based_for(classifier, 2, max(FEWEST_QUERIES, round(DECISION_QUERIES * effort)))
        return Catalogue(classifier.access, effort, span, colour, search.queries)

    @property
    def minimal(self) -> dict[str, Method]:
        """The search for the nearest example in each norm that the access allows."""
        if self.access == "gradients":
            return {name: Minimal(norm=norm, effort=self.effort) for name, norm in NORMS.items()}
        return {name: DecisionBased(NORMS[name], self.queries) for name in DECISION_NORMS}

    def within_budget(self, budgets: float | Sequence[float], norm: float) -> Method:
        """Return the attack that measures robust accuracy within some budgets."""
        standard = Standard(budgets, norm=norm, effort=self.effort)
        if self.access == "gradients":
            return standard
        if NAMES[norm] not in DECISION_NORMS:
            raise self._needs_gradients(f"A budget in {NAMES[norm]}", "Give --norm l2 or linf")
        square_steps = math.ceil(SQUARE_STEPS * self.effort) if self.access == "scores" else 0
        return BlackBox(standard.budgets, DecisionBased(norm, self.queries), square_steps)

    def choose(self, choice: Choice) -> dict[str, Method]:
        """Turn names, groups and methods into methods, under the names that results use.

        The first method in each norm gets the norm's name, and later ones keep their own.
        """
        wanted: dict[Method, str] = {}
        for entry in _entries(choice, GROUPS | {"minimal": tuple(self.minimal)}):
            if isinstance(entry, Method):
                wanted.setdefault(self._allowed(entry), f"{type(entry).__name__.lower()}{len(wanted)}")
            else:
                wanted.setdefault(self._named(entry), f"minimal_{entry}" if entry in NORMS else entry)
        if not wanted:
            raise AdvgeomError('The list of attacks is empty. Name at least one, such as "l2".')
        methods: dict[str, Method] = {}
        for method, name in wanted.items():
            norm = NAMES[method.measure]
            methods[name if norm in methods else norm] = method
        return methods

    def evidence(self, methods: Mapping[str, Method], budget_norm: float | None = None) -> dict[str, Method]:
        """Choose a minimal attack for each norm of `methods` that has none.

        Other methods stop at their budget or well past the boundary, so their distances overstate robustness.
        Without gradients the budget's norm gets one too, since only a search without a budget shows whether
        the attack could find an example at all.
        """
        norms = [method.measure for method in methods.values()]
        if budget_norm is not None and self.access != "gradients":
            norms.append(budget_norm)
        strongest = self.minimal
        covered = {
            method.measure
            for method in methods.values()
            if type(method) is type(strongest.get(NAMES[method.measure]))
        }
        return {f"minimal_{NAMES[norm]}": strongest[NAMES[norm]] for norm in norms if norm not in covered}

    def _named(self, name: str) -> Method:
        steps = SWEEP_STEPS_IN_COLOUR if self.colour else SWEEP_STEPS
        sweep = tuple(self.span * step / 100 for step in range(1, steps + 1))
        known: dict[str, Method] = {
            **{key: Minimal(norm=norm) for key, norm in NORMS.items()},
            **self.minimal,
            "pixel": GreedyPixel(),
            "ead": ElasticNet(),
            "cw": CarliniWagner(),
            "pgd": Sweep(PGD(0, keep="strongest"), sweep),
        }
        if name not in known:
            choices = ", ".join([*GROUPS, *known, "spatial"])
            raise AdvgeomError(f"There is no attack {name!r}. Choose from: {choices}.")
        return self._allowed(known[name], name)

    def _allowed(self, method: Method, name: str | None = None) -> Method:
        """Refuse a method whose failure on this model would be certain, or that nothing could back up."""
        if self.access != "gradients" and (
            method.uses_gradients or NAMES[method.measure] not in DECISION_NORMS
        ):
            subject = f"The attack {name or type(method).__name__}"
            raise self._needs_gradients(subject, "Choose the attacks l2 and linf")
        return method

    def _needs_gradients(self, subject: str, cure: str) -> AdvgeomError:
        return AdvgeomError(
            f"{subject} needs gradients, and this model gives only {self.access}. {cure}, or name a "
            "differentiable model with --surrogate."
        )


def method_names(choice: Choice) -> list[str]:
    """List the names under which an audit of a model with gradients will report these attacks."""
    return list(Catalogue().choose(split_spatial(choice)[0]))


def split_spatial(choice: Choice) -> tuple[Choice, Spatial | None]:
    """Take a rotation and translation out of a choice, since it has no norm. The rest is never empty."""
    entries = [Spatial() if entry == "spatial" else entry for entry in _entries(choice, {})]
    spatial = [entry for entry in entries if isinstance(entry, Spatial)]
    if not spatial:
        return choice, None
    if len(spatial) > 1:
        raise AdvgeomError("An audit runs one Spatial attack. Pass the one with the widest limits.")
    return [entry for entry in entries if entry not in spatial] or "minimal", spatial[0]


def _entries(choice: Choice, groups: Mapping[str, Sequence[str]]) -> Iterator[str | Method]:
    """Yield the methods and names in a choice, with each group replaced by its members."""
    if isinstance(choice, str):
        choice = choice.split(",")
    for entry in choice if isinstance(choice, Sequence) else [choice]:
        if isinstance(entry, Method):
            yield entry
        else:
            name = str(entry).strip()
            yield from groups.get(name, [name])
