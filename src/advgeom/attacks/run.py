"""`attack`: checks the input, splits it into chunks, runs a method, and confirms what it found."""

import math
import numbers
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advgeom.attacks import noise
from advgeom.attacks.domain import Domain
from advgeom.attacks.goal import Goal
from advgeom.attacks.method import Method, iterate
from advgeom.attacks.pgd import PGD
from advgeom.attacks.result import Adversarial, Status
from advgeom.attacks.task import Ledger, Task
from advgeom.core.errors import AdvgeomError, AdvgeomWarning
from advgeom.core.validation import (
    Bounds,
    as_inputs,
    as_labels,
    as_tensor,
    require_positive,
    warn_near_chance,
)
from advgeom.models.borrowing import Model, reseeded
from advgeom.models.classifier import OpenClassifier, decide, magnitude, open_classifier
from advgeom.models.optimised_copy import accelerated
from advgeom.models.outputs import Selector
from advgeom.runtime.runner import Job, Runner

CHUNK_VALUES = 1 << 18  # input values attacked together; the model sees them in smaller batches


def attack(
    model: Model,
    x: Any,
    y: Any,
    method: Method,
    *,
    target: Any = None,
    confidence: float | None = None,
    temperature: float = 1.0,
    bounds: Bounds = (0, 1),
    levels: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Adversarial:
    """Search for inputs near `x` that `model` does not classify as `y`.

    target: one class, one per input, or "random" for a wrong class each. None accepts any wrong class.
    confidence: the probability that the new class must reach, after the logits are divided by `temperature`.
    bounds: (lower, upper), as numbers or per feature, or None.
    levels: the number of evenly spaced values that a feature can take; 256 for 8-bit images.
    output: where the class scores are in the model's output: an index, a key or a function.
    """
    if y is None:
        raise AdvgeomError("y is None. Pass the labels, or the model's own predictions if there are none.")
    with open_classifier(model, x := as_inputs(x), output=output, batch_size=batch_size, seed=seed) as net:
        return search(
            net, x, as_labels(y, len(x), net.classes), method, target=target, confidence=confidence,
            temperature=temperature, bounds=bounds, levels=levels, seed=seed, warn=True,
        )  # fmt: skip


def search(
    net: OpenClassifier,
    x: Tensor,
    labels: Tensor | None,
    method: Method,
    *,
    target: Any = None,
    confidence: float | None = None,
    temperature: float = 1.0,
    bounds: Bounds = (0, 1),
    levels: int | None = None,
    seed: int = 0,
    warn: bool = False,
    hint: Tensor | None = None,
) -> Adversarial:
    """`attack` on a borrowed model. `hint` holds earlier examples, which count if they meet the goal."""
    if not isinstance(method, Method):
        raise AdvgeomError(
            f"method is {method!r}. Pass an attack with its options, such as attacks.Minimal(norm=2)."
        )
    if confidence is not None and not (isinstance(confidence, numbers.Real) and 0 < confidence < 1):
        raise AdvgeomError(f"confidence is {confidence!r}, but must lie between 0 and 1, such as 0.9.")
    require_positive("temperature", temperature)
    net, domain = net.steadied(), Domain(x, bounds, levels, net.device)
    if warn and levels is not None and not domain.on_levels(x):
        warnings.warn(
            f"The inputs are not on the {levels} levels, so each distance includes their rounding.",
            AdvgeomWarning,
            stacklevel=3,
        )
    x = x.clone(memory_format=torch.contiguous_format)
    label = torch.full((len(x),), -1, device=x.device) if labels is None else labels.to(x.device, copy=True)
    key = noise.keys(x, seed)
    targets = _targets(target, label, net.classes, key)
    goal = Goal(targets is not None, confidence, temperature)

    logits = net.logits(x)
    if warn:
        warn_near_chance(decide(logits), label, net.classes)
    already = goal.met(logits, label, targets)
    status = torch.where(already, Status.ALREADY_MET, Status.NOT_FOUND).to(torch.int8)
    examples, queries, pending = x.clone(), torch.ones_like(label), (~already).nonzero()[:, 0]
    per_row = {"logits": logits, "label": label, "rival": targets, "slack": _slack(logits, net), "key": key}
    flat, recalled = torch.zeros_like(already), ~already

    def work(rows: Tensor) -> list[Tensor]:
        taken = {name: values if values is None else values[rows] for name, values in per_row.items()}
        with reseeded(net.model, seed):  # not from the stream of whichever chunk asks first
            fast = accelerated(net)
        task = _task(fast, goal, domain, method, x[rows], None if hint is None else hint[rows], taken)
        method.run(task)
        recalled[rows] = False
        (won, fresh), ledger = _confirm(net, task), task.ledger
        return [t.cpu() for t in (won, ledger.best[won], fresh[won], ledger.slope == 0, ledger.queries)]

    parts = pending.tensor_split(math.ceil(len(pending) / chunk_rows(net))) if len(pending) else ()
    key = lambda: (net.fingerprint, method, goal, domain.lower, domain.upper, levels, x, hint, per_row)  # noqa: E731
    found = Runner.current().map(Job(title=type(method).__name__, parts=parts, compute=work, key=key))
    for rows, outcome in zip(parts, found, strict=True):
        confirmed, best, fresh, flat[rows], spent = (values.to(x.device) for values in outcome)
        status[rows[flat[rows]]] = Status.NO_GRADIENT
        status[won := rows[confirmed]] = Status.FOUND
        examples[won], logits[won] = best.view(-1, *domain.shape).to(x), fresh.to(logits)
        queries[rows] += spent

    if net.passes == 1 and (recalled := recalled & (status == Status.FOUND)).any():
        with reseeded(net.model, seed):  # later draws must not depend on what was recalled
            now = logits.index_put((recalled,), net.logits(examples[recalled]))
        if not goal.met(now, label, targets)[recalled].all():
            raise AdvgeomError(
                "Examples that an earlier run saved no longer fool the model: it depends on something "
                "outside itself that has changed. Set ADVGEOM_CACHE_GB=0, and use a new folder."
            )

    if warn and (blind := int(flat.sum())):
        warnings.warn(
            f"The gradient was zero or missing for {blind} of {len(x)} inputs, so their results are "
            "unreliable and say nothing about robustness. Run advgeom.check, then attacks.strengthen.",
            AdvgeomWarning,
            stacklevel=3,
        )
    return Adversarial(
        inputs=x,
        examples=examples,
        labels=None if labels is None else label,
        targets=targets,
        predicted=decide(logits),
        confidence=goal.certainty(logits),
        status=status,
        queries=queries * net.passes,
        norm=method.measure,
        settings={
            **method.describe(),
            "confidence": confidence,
            "temperature": temperature,
            "bounds": None if bounds is None else tuple(map(_storable, bounds)),
            "levels": levels,
            "seed": seed,
        },
    )


def chunk_rows(net: OpenClassifier) -> int:
    """The most inputs that are attacked together."""
    return max(net.batch_size, CHUNK_VALUES // net.sample[0].numel())


def worst_case(
    model: Model, x: Tensor, y: Tensor, method: PGD, *, bounds: Bounds = (0, 1), seed: int = 0
) -> Tensor:
    """Where one run of PGD ends for each input, fooled or not: what adversarial training learns from."""
    with open_classifier(model, x := as_inputs(x), seed=seed) as net:
        logits, domain = net.logits(x), Domain(x, bounds, None, net.device)
        per_row = {"logits": logits, "label": as_labels(y, len(x), net.classes), "rival": None}
        per_row |= {"slack": _slack(logits, net), "key": noise.keys(x, seed)}
        method = replace(method, keep="strongest")
        task = _task(accelerated(net), Goal(False, None, 1), domain, method, x, None, per_row)
        return domain.snap(task.clean, iterate(method, task).change).view_as(x).to(x) if len(x) else x


def _task(
    net: OpenClassifier,
    goal: Goal,
    domain: Domain,
    method: Method,
    x: Tensor,
    hint: Tensor | None,
    per_row: dict[str, Any],
) -> Task:
    clean = x.flatten(1).to(net.device, domain.dtype)
    ledger, rows = Ledger(clean, method.measure, method.strongest), torch.arange(len(x), device=net.device)
    earlier = clean[:, :0] if hint is None else hint.flatten(1).to(clean) - clean
    placed: dict[str, Any] = {name: v if v is None else v.to(net.device) for name, v in per_row.items()}
    task = Task(net, goal, domain, ledger, method.limit, rows, clean, hint=earlier, **placed)
    if hint is not None:
        task.evaluate(earlier)
    return task


def _targets(target: Any, label: Tensor, classes: int, key: Tensor) -> Tensor | None:
    if target is None:
        return None
    if isinstance(target, str):
        if target != "random":
            raise AdvgeomError(f'target is {target!r}. Pass a class index, one per input, or "random".')
        return (label + 1 + (noise.draw(key, 1, torch.float32)[:, 0] * (classes - 1)).long()) % classes
    target = as_tensor(target, "target")
    target = target.expand(len(label)) if target.ndim == 0 else target
    return as_labels(target, len(label), classes, "target").to(label.device, copy=True)


def _storable(bound: Any) -> Tensor | float | None:
    if bound is None or isinstance(bound, int | float):
        return bound
    return as_tensor(bound, "bounds").cpu().clone()


def _slack(logits: Tensor, net: OpenClassifier) -> Tensor:
    """Safely above the error of a margin, which changes with batch size and layout.

    The far larger spread of a random model gets less room, which would otherwise count as robustness.
    """
    relative = min(max(32 * net.precision, 1e-9), max(2 * net.precision, 1e-4))
    return relative * magnitude(logits) + (8 if net.passes == 1 else 4) * net.noise


def _confirm(net: OpenClassifier, task: Task) -> tuple[Tensor, Tensor]:
    """Which of the ledger's examples meet the goal in a fresh pass through the user's own model."""
    found, logits = task.found, task.logits.clone()
    logits[found] = net.logits(task.ledger.best[found].view(-1, *task.domain.shape))
    task.ledger.queries += found
    return found & task.goal.met(logits, task.label, task.rival), logits
