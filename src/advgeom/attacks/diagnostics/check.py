"""Whether a model's gradients can be trusted to find its adversarial examples.

The tests follow the warning signs listed by Athalye, Carlini and Wagner (2018).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advgeom.attacks import noise
from advgeom.attacks.domain import Domain
from advgeom.attacks.fidelity import missed
from advgeom.attacks.goal import Goal, rivals
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.pgd import SignDescent
from advgeom.attacks.result import Adversarial, median
from advgeom.attacks.run import chunk_rows, search
from advgeom.attacks.square import ShrinkingSquare
from advgeom.attacks.strengthen import Noise, again, from_twin
from advgeom.core.progress import progress
from advgeom.core.results import Result
from advgeom.core.validation import (
    Bounds,
    as_inputs,
    as_labels,
    require_count,
    require_positive,
    warn_near_chance,
)
from advgeom.models.borrowing import Model
from advgeom.models.classifier import OpenClassifier, decide, open_classifier
from advgeom.models.outputs import Selector
from advgeom.runtime.runner import Job, Runner
from advgeom.threat.norms import unit_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Finding = dict[str, Any]
PLAIN = Goal(targeted=False, confidence=None, temperature=1)
CLEARLY = 0.9  # one distance beats another if it is below this share of it
SEGMENTS = 16


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Check(Result):
    """Each finding has a name, a measured value, its upper limit, `passed`, and a sentence."""

    findings: list[Finding]

    @property
    def reliable(self) -> bool:
        return not self.reasons

    @property
    def reasons(self) -> list[str]:
        return [finding["detail"] for finding in self.findings if not finding["passed"]]

    def plot(self, **options: Any) -> "Figure":
        """Draw the main figure of this result."""
        from advgeom.attacks.diagnostics.figures import plot_check

        return plot_check(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        return {key: [finding[key] for finding in self.findings] for key in self.findings[0]}

    def summary(self) -> dict[str, Any]:
        return {"reliable": self.reliable, "reasons": self.reasons}


def check(
    model: Model,
    x: Any,
    y: Any,
    *,
    twin: Model | None = None,
    samples: int = 32,
    effort: float = 1,
    bounds: Bounds = (0, 1),
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Check:
    """Look for signs that gradient attacks overstate the model's robustness, on `samples` correct inputs.

    twin: a similar model with sound gradients. Its examples should not fool `model` sooner than its own do.
    effort: scales the steps of the tests' attacks.
    """
    require_count("samples", samples)
    require_positive("effort", effort)
    with open_classifier(model, x := as_inputs(x), output=output, batch_size=batch_size, seed=seed) as net:
        domain, y = Domain(x, bounds, None, x.device), as_labels(y, len(x), net.classes).to(x.device)
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(int(seed)))[
            : max(256, 8 * samples)
        ]
        x, y = x[order], y[order]
        predicted = decide(net.logits(x))
        warn_near_chance(predicted, y, net.classes)
        x, y = x[predicted == y][:samples], y[predicted == y][:samples]
        broken = _share(predicted < 0)
        findings = [
            _finding("finite outputs", broken, 0, f"The output is NaN for {broken:.0%} of the inputs.")
        ]
        if not len(x):
            findings = [
                _finding("inputs", 1, 0, "No input is classified correctly, so nothing could be checked.")
            ]
        else:

            def examine() -> tuple[Adversarial, list[Finding]]:
                l2, linf = (
                    search(net, x, y, Minimal(norm, effort=effort), bounds=bounds, seed=seed)
                    for norm in (2, math.inf)
                )
                return l2, [*_inspect(net, domain, l2, y), *_compete(net, domain, l2, linf, effort)]

            with progress("Checking gradients", None):
                if len(x) > chunk_rows(net):
                    l2, found = examine()
                else:  # too few inputs to share out, so one worker takes all the tests
                    key = lambda: (net.fingerprint, x, y, domain.lower, domain.upper, effort, seed)  # noqa: E731
                    job = Job(title="Testing", parts=[None], compute=lambda _: examine(), key=key)
                    ((l2, found),) = Runner.current().map(job)
                findings += found
                if twin is not None:
                    findings.append(
                        _beaten(
                            "transfer", "Transfer from the twin", l2, from_twin(net, twin, l2, output, effort)
                        )
                    )
    return Check(findings=findings, settings={"samples": len(x), "effort": effort, "seed": seed})


def _inspect(net: OpenClassifier, domain: Domain, adv: Adversarial, y: Tensor) -> Iterator[Finding]:
    """Tests on the outputs and gradients themselves."""
    logits, varying = net.logits(adv.inputs), _share(net.varying(adv.inputs))
    yield _finding(
        "repeatable", varying, 0, f"The output differs between two passes for {varying:.0%} of the inputs."
    )

    lead = -median(PLAIN.margin(logits, y, None))
    yield _finding(
        "saturation", lead, 80,
        f"The top logit leads by a median of {lead:.3g}; past 80 a saturated softmax hides its gradient.",
    )  # fmt: skip

    # Walk to the example, and as far again at random, since a wrong gradient may be right along itself.
    clean = adv.inputs.flatten(1).to(domain.dtype)
    change = adv.examples.flatten(1) - clean
    length = change.norm(dim=1, keepdim=True)
    random = noise.draw(noise.keys(clean, adv.settings["seed"]), clean.shape[1], clean.dtype, normal=True)
    change += unit_length(random) * length.where(length > 0, clean.norm(dim=1, keepdim=True))
    change, rival = domain.snap(clean, change) - clean, rivals(logits, y, 1)[:, 0]
    values, slopes, zero, broken = [], [], [], []
    for i in range(SEGMENTS + 1):
        value, gradient = _gradient(net, (clean + i / SEGMENTS * change).view_as(adv.inputs), y, rival)
        values.append(value)
        slopes.append((gradient * change).sum(1))
        zero.append(~gradient.any(1))
        broken.append(~gradient.isfinite().all(1))
    flat, bad = _share(zero[0]), _share(torch.stack(broken).any(0))
    yield _finding(
        "nonzero gradients", flat, 0.1, f"The gradient is zero or missing for {flat:.0%} of the inputs."
    )
    yield _finding(
        "finite gradients", bad, 0, f"The gradient is NaN or infinite near {bad:.0%} of the inputs."
    )

    error = median(missed(values, slopes))
    yield _finding(
        "true gradients",
        error,
        0.25,
        f"On the way to the boundary, the gradient misses {error:.0%} of the margin's change.",
    )


def _compete(
    net: OpenClassifier, domain: Domain, l2: Adversarial, linf: Adversarial, effort: float
) -> Iterator[Finding]:
    """Tests that set one attack against another."""
    reach = domain.width
    if not domain.bounded:
        reach = 10 * max(float(l2.inputs.abs().max()), float(linf.distance.nan_to_num(0, 0).max()))
    steps = max(10, round(100 * effort))
    failed = _share(~again(net, l2, SignDescent(step_size=2 * (reach or 1) / steps, steps=steps)).success)
    yield _finding(
        "unbounded attack",
        failed,
        0.1,
        f"A gradient attack with no budget fails on {failed:.0%} of the inputs.",
    )
    yield _beaten("noise", "Plain noise", linf, again(net, linf, Noise(0.99 * CLEARLY, 20), linf))
    yield _beaten(
        "gradient-free attack",
        "A gradient-free attack",
        linf,
        again(net, linf, ShrinkingSquare(math.inf, 4 * steps), linf),
    )
    longer = again(net, l2, Minimal(2, effort=3 * effort))
    gain = 1 - float((longer.distance / l2.distance).nan_to_num(1, 1).clamp_max(1).mean())
    yield _finding(
        "convergence", gain, 0.1, f"Three times the effort shortens the L2 distances by {gain:.1%}."
    )


def _gradient(net: OpenClassifier, x: Tensor, y: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
    """The margin and its gradient as the model gives it, NaN included."""

    def run(rows: slice) -> tuple[Tensor, Tensor]:
        batch, own, other = (t[rows].to(net.device) for t in (x, y, rival))
        return net.gradient(batch, lambda logits: PLAIN.margin(logits, own, other))[1:]

    parts = net.batches.map(run, len(x))
    value, gradient = (torch.cat(column).to(x.device) for column in zip(*parts, strict=True))
    return value, gradient.flatten(1)


def _beaten(name: str, subject: str, ours: Adversarial, theirs: Adversarial) -> Finding:
    share = _share(theirs.distance < CLEARLY * ours.distance)
    return _finding(
        name, share, 0.1, f"{subject} clearly beats the gradient attack on {share:.0%} of the inputs."
    )


def _share(flags: Tensor) -> float:
    return float(flags.double().mean())


def _finding(name: str, value: float, limit: float, detail: str) -> Finding:
    return {"name": name, "passed": value <= limit, "value": value, "limit": limit, "detail": detail}
