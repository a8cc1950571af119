"""A comparison as plain values: summary.json, and the columns of samples.csv."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks.result import Adversarial, median, share

if TYPE_CHECKING:
    from advgeom.workflows.compare.result import Comparison


def columns(result: "Comparison") -> dict[str, Tensor | list[Any]]:
    """Return one record per model and attacked input."""
    rows, names = result.indices[result.attacked], result.models
    distances = {
        f"{key}_distance": torch.cat([result.attacks[name][key].distance for name in names])
        for key in result.attacks[names[0]]
    }
    return {
        "model": [name for name in names for _ in rows],
        "index": rows.repeat(len(names)),
        "label": result.labels[result.attacked].repeat(len(names)),
        **distances,
    }


def summary(result: "Comparison") -> dict[str, Any]:
    """Return the content of summary.json."""
    return {
        "format": 2,
        "data": result.data,
        **result.rules.summary(),
        "samples": len(result),
        "attacked": int(result.attacked.sum()),
        "baseline": result.models[0],
        "verdicts": {name: result.verdict(name) for name in result.differences},
        "differences": {
            name: {key: interval._asdict() for key, interval in row.items()}
            for name, row in result.differences.items()
        },
        "robust_gains": {
            name: {title: gain._asdict() for title, gain in row.items()}
            for name, row in result.robust_gains.items()
        },
        "models": {name: _model_entry(result, name) for name in result.models},
        "methods": result.methods(),
        "notes": [*result.caveats, *result.notes],
        "settings": result.settings,
        "seconds": result.seconds,
        "versions": result.versions,
    }


def _model_entry(result: "Comparison", name: str) -> dict[str, Any]:
    confident = result.attacks[name].get("confident")
    return {
        "access": result.access(name),
        "accuracy": share(result.predicted[name] == result.labels),
        **result.test_answers(name).summary(),
        **result.checks[name].summary(),
        "calibration": result.calibrations[name].summary() if name in result.calibrations else None,
        "attacks": {
            key: {"success_rate": share(adv.success), "median_distance": median(adv.distance)}
            for key, adv in result.attacks[name].items()
        },
        "budgets": [one.summary() for one in result.robustness.get(name, ())],
        "mean_squared_distance": None if confident is None else _mean_squared_distance(confident),
        "trace": result.traces[name].summary() if name in result.traces else None,
    }


def _mean_squared_distance(adv: Adversarial) -> float:
    """Return the mean over the examples of the squared change per feature."""
    return float(adv.distance[adv.success].double().square().mean() / adv.inputs[0].numel())
