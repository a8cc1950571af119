"""An audit as plain values: the content of summary.json, and the columns of samples.csv."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from advgeom.attacks.result import Adversarial, median, share
from advgeom.data import Schema
from advgeom.manifold import Trace
from advgeom.threat.norms import NAMES

if TYPE_CHECKING:
    from advgeom.workflows.audit.result import Audit

FORMAT = 2  # In format 1, every distance on a table was in the columns' own units.
WEAKEST = 5  # inputs that the summary and the terminal name
LISTED_CHANGES = 20  # in a cell of samples.csv; examples.csv has every value


def summary(audit: "Audit") -> dict[str, Any]:
    """Return the content of summary.json."""
    norms = dict.fromkeys(NAMES[adv.norm] for adv in audit.attacks.values())
    return {
        "format": FORMAT,
        "model": audit.model,
        "data": audit.data,
        "samples": len(audit),
        "access": audit.access,
        **audit.rules.summary(),
        "accuracy": audit.accuracy,
        **audit.test_answers.summary(),
        **audit.check.summary(),
        "median_nearest": {norm: median(audit.nearest(norm)) for norm in norms},
        "weakest": weakest(audit),
        "attacks": _entries(audit, audit.attacks),
        "evidence": _entries(audit, audit.evidence),
        "exploited": [use._asdict() for use in audit.exploited],
        "budget": _budget_entry(audit),
        "certified": audit.certificate and replace(audit.certificate, budget=None).summary(),
        "spatial": audit.spatial and audit.spatial.summary(),
        "corruptions": audit.corruptions and audit.corruptions.rows(),
        "confident": _entries(audit, audit.adversarial).get("confident"),
        "rubbish": _entries(audit, audit.rubbish),
        "boundaries": {name: boundary.summary() for name, boundary in audit.boundaries.items()},
        "entanglement": audit.entanglement and audit.entanglement.summary(),
        "calibration": audit.calibration and audit.calibration.summary(),
        "notes": audit.notes,
        "plan": None if audit.plan is None else audit.plan.summary(),
        "settings": audit.settings,
        "seconds": audit.seconds,
        "versions": audit.versions,
    }


def columns(audit: "Audit") -> dict[str, Tensor | list[Any]]:
    """Return one record per audited input, in which None marks what was not measured."""
    table: dict[str, Tensor | list[Any]] = {
        "index": audit.indices,
        "name": audit.names,
        "label": audit.labels,
        "predicted": audit.predicted,
    }
    if audit.rules.sentences:
        table["units"] = [audit.rules.units] * len(audit)
    for name, adv in (audit.adversarial | audit.evidence).items():
        table[f"{name}_distance"] = audit.distance(name)
        table[f"{name}_predicted"] = _per_audited_input(audit, adv.predicted.tolist())
        if audit.schema is not None:
            changes = [changes_in_words(audit.schema, adv, row) for row in range(len(adv))]
            table[f"{name}_changes"] = _per_audited_input(audit, changes)
        if name in audit.traces:
            path = audit.traces[name]
            layers = [path.layers[i] if i >= 0 else None for i in path.crossing.tolist()]
            table[f"{name}_crossing"] = _per_audited_input(audit, layers)
    if audit.certificate is not None:
        table["certified_radius"] = audit.certificate.radius
    if audit.standard is not None:
        table["robust"] = audit.robust_within(audit.standard.budget)
        table["broken_by"] = _per_audited_input(audit, audit.standard.broken_by)
    if audit.spatial is not None:
        spatial = audit.spatial.columns()
        table |= {
            f"spatial_{key}": spatial[key] for key in ("predicted", "angle", "shift_right", "shift_down")
        }
    return table


def weakest(audit: "Audit") -> list[dict[str, Any]]:
    """List the attacked inputs with the nearest examples, by the L2 attack or else by the first."""
    name = "l2" if "l2" in audit.attacks else next(iter(audit.attacks))
    adv, audited = audit.attacks[name], audit.attacked.nonzero()[:, 0]
    rows = adv.distance.argsort(stable=True)[: min(WEAKEST, int(adv.success.sum()))]
    return [
        {
            "index": int(audit.indices[audited[row]]),
            "name": audit.names[audited[row]],
            "attack": name,
            "distance": float(adv.distance[row]),
            "changes": None
            if audit.schema is None
            else [
                one._asdict()
                for one in audit.schema.changes(adv.inputs[row], adv.examples[row], LISTED_CHANGES)
            ],
        }
        for row in rows.tolist()
    ]


def changes_in_words(schema: Schema, adv: Adversarial, row: int, most: int = LISTED_CHANGES) -> str | None:
    """Write the largest changes of one example in the table's own units, or None if it has none."""
    changes = schema.changes(adv.inputs[row], adv.examples[row], most + 1)
    words = [f"{change.feature}: {change.before} -> {change.after}" for change in changes[:most]]
    return "; ".join([*words, "and more"] if len(changes) > most else words) or None


def _budget_entry(audit: "Audit") -> dict[str, Any] | None:
    standard = audit.standard
    if standard is None:
        return None
    single_pass = audit.within_budget and audit.within_budget.single_pass
    return {
        "norm": NAMES[standard.norm],
        "size": standard.budget,
        "robust_accuracy": share(audit.robust_within(standard.budget)),
        "certified_accuracy": audit.certificate and audit.certified_accuracy(standard.budget),
        "all": [{"size": one, "robust_accuracy": share(audit.robust_within(one))} for one in audit.budgets],
        "broken_by": dict(Counter(filter(None, standard.broken_by))),
        "single_pass_accuracy": single_pass._asdict() if single_pass else None,
    }


def _entries(audit: "Audit", attacks: dict[str, Adversarial]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            **adv.summary(),
            "success_rate": share(adv.success),
            "median_distance": median(adv.distance),
            "median_distances": {norm: median(sizes) for norm, sizes in adv.distances.items()},
            "trace": _trace_entry(audit.traces[name]) if name in audit.traces else None,
        }
        for name, adv in attacks.items()
    }


def _trace_entry(path: Trace) -> dict[str, Any]:
    """Summarise a trace. `typical_layer` is the median crossing among the examples that cross at all."""
    crossing = path.crossing[path.crossing >= 0].cpu()
    return {**path.summary(), "typical_layer": path.layers[crossing.median()] if len(crossing) else None}


def _per_audited_input(audit: "Audit", values: list[Any]) -> list[Any]:
    """Spread the values of the attacked inputs over all audited ones."""
    remaining = iter(values)
    return [next(remaining) if attacked else None for attacked in audit.attacked.tolist()]
