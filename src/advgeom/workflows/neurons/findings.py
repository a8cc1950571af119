"""The headline sentences on a layer's neurons. Each claims only what exceeds their pointwise controls."""

import math
from typing import Any, NamedTuple

from advgeom.report.findings import Finding
from advgeom.report.intervals import Interval
from advgeom.report.words import decimals, percent, size
from advgeom.response import Curvature
from advgeom.workflows.neurons.measures import SLIGHT_BEND, medians, side
from advgeom.workflows.neurons.result import Neurons

HARDLY_ANY = 0.05  # of the fitted planes; all but this share count as all
CLEAR_MAJORITY = 2  # times as many planes as bend the other way
PLANES = {"comparison": "in planes toward other neurons", "random": "in random planes"}
SUPPRESSORS = {"cross_suppression": "a grating at right angles", "surround_suppression": "their surround"}


class Wording(NamedTuple):
    """The words of a finding on one measure, and the section of the page that shows it."""

    subject: str
    lower: str
    higher: str
    measure: str
    unit: str
    section: str


CONTROLLED = {
    "circular_variance": Wording(
        subject="tuning to orientation",
        lower="more sharply tuned to orientation",
        higher="more broadly tuned to orientation",
        measure="The median circular variance (0 is a single orientation, and 1 is flat or silent)",
        unit="",
        section="gratings",
    ),
    "selected": Wording(
        subject="selectivity",
        lower="more selective",
        higher="less selective",
        measure="The median number of inputs that drive a neuron past half of its maximum",
        unit=" doublings",
        section="natural",
    ),
}


def findings(neurons: Neurons) -> list[Finding]:
    """List the report's headline sentences. Each is chosen by the measurements that it quotes."""
    summary = neurons.summary()
    selective, estimates = summary["selectivity"] or {}, medians(neurons)
    found = (
        *_bends(neurons.curvature),
        *(_against_controls(name, selective, estimates) for name in CONTROLLED),
        _suppression(selective, estimates),
        _phase(neurons, selective),
        _attacks(summary),
    )
    return [finding for finding in found if finding]


def spread(estimate: Interval) -> str:
    """Write an estimate with its 95% interval over neurons."""
    if math.isinf(estimate.low) or math.isinf(estimate.high):
        return f"{number(estimate.value)} (too few neurons for an interval)"
    return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"


def number(value: float) -> str:
    """Write a measure so that one which is only rounding reads as zero."""
    return decimals(value) if abs(value) < 1 else size(value)


def _bends(curvature: Curvature) -> list[Finding]:
    """Say which way the contours bend in each kind of plane. Kinds that agree share one finding."""
    kinds = {kind: curvature[mask] for kind, mask in curvature.kinds().items()}
    kinds = {kind: planes for kind, planes in kinds.items() if planes.iso.isfinite().any()}
    if not kinds:
        commonest = next(iter(curvature.summary()["unmeasured"]))
        return [Finding("No contour could be fitted.", f"Most often {commonest}.", "curvature")]
    claims = {kind: _shape(planes) for kind, planes in kinds.items()}
    details = {kind: _bend_detail(kind, planes) for kind, planes in kinds.items()}
    if len(set(claims.values())) == 1:
        claim = next(iter(claims.values()))
        return [Finding(f"{claim.capitalize()}.", " ".join(details.values()), "curvature")]
    return [
        Finding(f"{PLANES[kind].capitalize()}, {claims[kind]}.", details[kind], "curvature") for kind in kinds
    ]


def _shape(planes: Curvature) -> str:
    iso = planes.iso[planes.iso.isfinite()]
    outward, inward = (float((sign * iso > SLIGHT_BEND).double().mean()) for sign in (1, -1))
    if outward + inward < HARDLY_ANY:
        return "the contours are flat, as those of pointwise neurons are"
    if outward + inward < 0.5:
        return "most contours are flat, and some bend"
    if max(outward, inward) <= CLEAR_MAJORITY * min(outward, inward):
        return "the contours bend both ways"
    how_many = "the" if max(outward, inward) > 1 - HARDLY_ANY else "most"
    return f"{how_many} contours bend {'toward' if outward > inward else 'away from'} the preferred stimulus"


def _bend_detail(kind: str, planes: Curvature) -> str:
    fit = planes.summary()
    outward = float((planes.iso > SLIGHT_BEND).sum()) / fit["measured"]
    return (
        f"Of {fit['measured']:,} contours {PLANES[kind]}, {percent(outward)} bend toward the preferred "
        f"stimulus (exo-origin) by over {SLIGHT_BEND}, and the median is {decimals(fit['median_iso'])}."
    )


def _against_controls(name: str, summary: dict[str, Any], estimates: dict[str, Interval]) -> Finding | None:
    """Hold one of the `CONTROLLED` measures against the controls, if both responded."""
    gap, wording = estimates.get(f"excess_{name}"), CONTROLLED[name]
    if gap is None:
        return None
    claim = f"Their {wording.subject} is not measurably different from that of their pointwise controls."
    if direction := side(f"excess_{name}", gap):
        claim = (
            f"They are {wording.higher if direction > 0 else wording.lower} than their pointwise controls."
        )
    own, control, plain = (
        number(summary.get(f"median_{prefix}{name}", math.nan)) for prefix in ("", "control_", "threshold_")
    )
    detail = (
        f"{wording.measure} is {own}, against {control} for a control and {plain} for a plain threshold. "
        f"Neuron by neuron, the excess over both is {spread(gap)}{wording.unit}."
    )
    return Finding(claim, detail, wording.section)


def _suppression(summary: dict[str, Any], estimates: dict[str, Interval]) -> Finding | None:
    """Name what suppresses the neurons more than their controls, if anything does."""
    beyond = [
        name
        for name in SUPPRESSORS
        # Both the excess and the loss itself must be clear, since a control may gain from a mask.
        if (excess := f"excess_{name}") in estimates
        and min(side(excess, estimates[excess]), side(excess, estimates[name])) > 0
    ]
    if not beyond:
        return None
    details = (
        f"They lose a median of {summary[f'median_{name}']:z.0%} of their response to {SUPPRESSORS[name]}, "
        f"against {summary[f'median_control_{name}']:z.0%}."
        for name in beyond
    )
    causes = " and by ".join(SUPPRESSORS[name] for name in beyond)
    return Finding(
        f"Beyond their pointwise controls, they are suppressed by {causes}.", " ".join(details), "battery"
    )


def _phase(neurons: Neurons, summary: dict[str, Any]) -> Finding | None:
    """Count the phase-invariant neurons, which no pointwise neuron is."""
    if neurons.phase_planes is None:
        return None
    detail = (
        "Their angles are taken to the nearest phase of the preferred stimulus. In the plane of two phases, "
        f"their median curvature is {decimals(neurons.phase_planes.summary()['median_iso'])}."
    )
    claim = f"{summary['phase_invariant']:,} of the {len(neurons.units):,} neurons are phase-invariant."
    return Finding(claim, detail, "maps")


def _attacks(summary: dict[str, Any]) -> Finding | None:
    """Say at what angle the attacks cross the contours, if any of them moved."""
    angle = summary["neuron_attack"]["median_contour_angle"]
    if math.isnan(angle):
        return None
    detail = "That is the median over its steps, projected into the planes shown; 90° is straight uphill."
    whole = summary["classifier_attack"]
    if whole and not math.isnan(whole["median_contour_angle"]):
        detail += f" An attack on the whole classifier crosses at {whole['median_contour_angle']:.0f}°."
    return Finding(f"An attack on one neuron crosses its contours at {angle:.0f}°.", detail, "maps")
