"""Everything that an audit knows about one input. `audit[i]` and the report's explorer both read it here."""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial
from advgeom.attacks.spatial import Transformed
from advgeom.data.schema import Change
from advgeom.report.words import NORMS, percent, size, title
from advgeom.threat.norms import NAMES
from advgeom.workflows.audit.features import Features
from advgeom.workflows.audit.neighbours import Neighbour

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from advgeom.workflows.audit.result import Audit


class Step(NamedTuple):
    """An example at one layer.

    Attributes
    ----------
    layer
        The layer's name.
    ratio
        Of the nearest training inputs of the original or the predicted class, the share in the original.
    neighbours
        The nearest training inputs of any class, nearest first.
    """

    layer: str
    ratio: float
    neighbours: list[Neighbour]


@dataclass(frozen=True, eq=False)
class Example:
    """One attack's adversarial example for one input.

    Attributes
    ----------
    predicted, confidence
        The class that the model gives it, and the calibrated probability of that class if it gives scores.
    distances
        The size of the perturbation in each norm. It is empty for a rotation and shift, which has none.
    motion
        That rotation and shift in words, and empty for any other example.
    crossing
        The index in `path` of the layer from which it stays across, or None if there is no such layer.
    path
        A `Step` for each layer. It is empty if the example was not traced.
    clean, adversarial
        The input and the example.
    """

    predicted: int
    confidence: float | None
    distances: dict[str, float]
    motion: str
    crossing: int | None
    path: list[Step] = field(repr=False)
    clean: Tensor = field(repr=False)
    adversarial: Tensor = field(repr=False)
    _features: Features = field(repr=False)

    @property
    def perturbation(self) -> Tensor:
        """The example less the input, in the data's own units."""
        return self.adversarial - self.clean

    def changes(self, most: int | None = None) -> list[Change]:
        """List all changed features or the `most` largest changes, in the data's own units and words."""
        return self._features.changes(self.clean, self.adversarial, most)


@dataclass(eq=False, repr=False)
class AuditedInput(dict[str, Any]):
    """One audited input, as `audit[i]` returns it. As a dict it is the input's row of samples.csv.

    Attributes
    ----------
    name
        Its file name, or its row in the user's own data.
    classes
        The names of the model's classes.
    label, predicted
        Its true class, and the model's answer without an attack. That is -1 if it gives no class.
    clean
        Its values. They are None if a file from version 0.1.0 lacks them.
    distances
        In each norm, the distance to the nearest wrong answer that was found. It is 0 for a misclassified
        input, and infinite where the attacks found nothing, which is no evidence of robustness.
    radius
        The distance within which it is proven that no example exists, or None if there are no proofs.
    examples
        The `Example` of each attack that fooled the model on it.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x, y = torch.tensor([[0.8, 0.2], [0.2, 0.8]]), torch.tensor([0, 1])
    >>> one = ag.audit(lambda v: v, (x, y, x, y), attacks="linf", rubbish=0, references=0)[0]
    >>> one.label, one.examples["linf"].predicted, round(one.distances["linf"], 2)
    (0, 1, 0.3)
    """

    name: str
    classes: list[str]
    label: int
    predicted: int
    clean: Tensor | None
    distances: dict[str, float]
    radius: float | None
    examples: dict[str, Example]
    _features: Features
    _extent: tuple[float, float] | None

    def features(self, most: int | None = None) -> dict[str, str]:
        """Write the clean values of all features or of the first `most`, in the data's own words."""
        return {} if self.clean is None else self._features.describe(self.clean, most)

    def plot(self, attack: str | None = None, **options: Any) -> "Figure":
        """Draw the input, each example with its perturbation, and their paths through the layers.

        Parameters
        ----------
        attack
            The example whose nearest training inputs are listed. The default is the first that crosses.
        **options
            `ax` and `panel`, as in every `plot`.

        Returns
        -------
        matplotlib.figure.Figure
            The figure.

        Raises
        ------
        AdvgeomError
            If that attack has no traced example for this input.
        """
        from advgeom.workflows.audit.input_figure import plot

        return plot(self, self._extent, self._features, attack, **options)

    @property
    def answer(self) -> str:
        """The name of the class that the model gives it without an attack."""
        return self.classes[self.predicted] if self.predicted >= 0 else "no class"

    def __repr__(self) -> str:
        wrong = "" if self.predicted == self.label else f", misclassified as {self.answer!r}"
        lines = [f"AuditedInput {self.name!r} of class {self.classes[self.label]!r}{wrong}"]
        for name, example in self.examples.items():
            sizes = [f"{NORMS[norm]} {size(distance)}" for norm, distance in example.distances.items()]
            answer = repr(self.classes[example.predicted])
            if example.confidence is not None:
                answer += f" ({percent(example.confidence)})"
            line = f"  {title(name)}: taken for {answer} after {example.motion or ', '.join(sizes)}"
            if example.crossing is not None:
                line += f"; crosses at {example.path[example.crossing].layer!r}"
            lines.append(line)
        return "\n".join(lines)


class _Rows(NamedTuple):
    """An attack's result, and for each audited input the row of its example there, or -1."""

    attack: str
    adv: Adversarial
    rows: Tensor


class AuditedInputs:
    """An audit's inputs by their position. What needs a pass over all of them is computed once."""

    def __init__(self, audit: "Audit") -> None:
        self._audit = audit
        self.features = Features(audit.schema, audit.features)
        self._crossings = {name: path.crossing for name, path in audit.traces.items()}
        self._layers = {name: path.layer_titles for name, path in audit.traces.items()}
        self._neighbour = None if audit.neighbours is None else cache(audit.neighbours.__getitem__)

    @cached_property
    def distances(self) -> dict[str, Tensor]:
        """`AuditedInput.distances` for all inputs at once."""
        audit = self._audit
        unharmed = torch.where(audit.predicted == audit.labels, math.inf, 0).double()
        nearest = dict.fromkeys(NORMS, unharmed)
        for _, adv, rows in self._in_norms:
            for norm, sizes in adv.distances.items():
                nearest[norm] = nearest[norm].minimum(sizes[rows].double().where(rows >= 0, math.inf))
        if (proofs := audit.certificate) is not None:
            nearest[NAMES[proofs.norm]] = nearest[NAMES[proofs.norm]].minimum(proofs.distance)
        return nearest

    @cached_property
    def classes(self) -> list[str]:
        """The classes' names, and one for any answer beyond them from a function that returns labels."""
        answers = [self._audit.predicted, *(found.adv.predicted for found in self._in_norms + self._spatial)]
        beyond = int(torch.cat(answers).max()) + 1 - len(self._audit.classes)
        return [*self._audit.classes, *["another class"] * beyond]

    @cached_property
    def extent(self) -> tuple[float, float] | None:
        """The values that are drawn as black and as white, or None if the inputs are no pictures."""
        from advgeom.report import images

        x = self._in_norms[0].adv.inputs
        return images.extent(x) if images.is_image(x) else None

    def __getitem__(self, index: int) -> AuditedInput:
        audit, record = self._audit, self._records[index]
        clean = audit.inputs[index]
        is_stored = audit.unattacked is not None or bool(audit.attacked[index])
        one = AuditedInput(
            name=audit.names[index],
            classes=self.classes,
            label=int(audit.labels[index]),
            predicted=int(audit.predicted[index]),
            clean=clean if is_stored else None,
            distances={norm: float(sizes[index]) for norm, sizes in self.distances.items()},
            radius=None if audit.certificate is None else float(audit.certificate.radius[index]),
            examples={
                attack: self._example(attack, adv, row)
                for attack, adv, rows in [*self._in_norms, *self._spatial]
                if (row := int(rows[index])) >= 0
            },
            _features=self.features,
            _extent=self.extent,
        )
        one.update(record)
        return one

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return self._audit.rows()

    @cached_property
    def _in_norms(self) -> list[_Rows]:
        audit = self._audit
        found = [_rows(name, adv, audit.attacked) for name, adv in (audit.examples | audit.evidence).items()]
        if audit.standard_target_class is not None:
            found.append(_rows("budget", audit.standard_target_class, audit.in_target_class))
        return found

    @cached_property
    def _spatial(self) -> list[_Rows]:
        audit = self._audit
        if audit.spatial is None:
            return []
        fooled = audit.spatial.success & (audit.predicted == audit.labels)
        return [_Rows("spatial", audit.spatial, torch.arange(len(audit)).where(fooled, -1))]

    def _example(self, attack: str, adv: Adversarial, row: int) -> Example:
        distances, motion = {}, ""
        if isinstance(adv, Transformed):
            angle, (right, down) = float(adv.angle[row]), adv.shift[row].tolist()
            motion = f"a turn of {size(angle)}° and a shift of {size(right)} right, {size(down)} down"
        else:
            distances = {norm: float(sizes[row]) for norm, sizes in adv.distances.items()}
        path = self._path(attack, row)
        crossing = int(self._crossings[attack][row]) if path else -1
        return Example(
            predicted=int(adv.predicted[row]),
            confidence=None if self._audit.access == "labels" else float(adv.confidence[row]),
            distances=distances,
            motion=motion,
            crossing=None if crossing < 0 else crossing,
            path=path,
            clean=adv.inputs[row],
            adversarial=adv.examples[row],
            _features=self.features,
        )

    def _path(self, attack: str, row: int) -> list[Step]:
        trace = self._audit.traces.get(attack)
        if trace is None or not trace.traced[row]:
            return []
        neighbours: list[list[Neighbour]] = [[] for _ in trace.layers]
        if trace.neighbours is not None and self._neighbour is not None:
            neighbours = [list(map(self._neighbour, rows)) for rows in trace.neighbours[row].tolist()]
        return list(map(Step, self._layers[attack], trace.ratio[row].tolist(), neighbours))


def _rows(attack: str, adv: Adversarial, among: Tensor) -> _Rows:
    """Spread the rows of an attack on the inputs of the mask `among` over all audited inputs."""
    found = torch.arange(len(adv)).where(adv.success, -1)
    return _Rows(attack, adv, torch.full(among.shape, -1).masked_scatter(among, found))
