"""What an audit found, in plain words. Every sentence is chosen by the measurements that it quotes."""

import math
from collections import Counter

import torch

from advgeom.attacks.result import Adversarial, median
from advgeom.manifold import Trace
from advgeom.report.findings import Finding
from advgeom.report.words import NORMS, count, listing, percent, size, title
from advgeom.threat.norms import NAMES
from advgeom.workflows.audit.result import Audit

FEWEST_PER_CLASS = 10


def findings(audit: Audit) -> list[Finding]:
    found = (f(audit) for f in (_fooled, _within_budget, _crossing, _classes, _rubbish, _calibration))
    return [finding for finding in found if finding]


def goal(audit: Audit) -> str:
    """What counts as fooling the model, as the end of "made to ..."."""
    target, confidence = audit.settings["target"], audit.settings["confidence"]
    answer = {None: "a wrong answer", "random": "a wrong answer chosen at random"}.get(target)
    answer = answer or f"the answer “{audit.classes[target]}”"
    return f"give {answer}" + (f" with {100 * confidence:g}% confidence" if confidence else "")


def spoken(audit: Audit, norm: str, distance: float) -> str:
    """A distance as people quote it: Linf in 255ths for images in [0, 1]."""
    bounds, x = audit.settings["bounds"], lead(audit).inputs
    unit = bounds is not None and all(isinstance(side, int | float) for side in bounds) and bounds == (0, 1)
    in_levels = norm == "linf" and unit and x.ndim == 4 and math.isfinite(distance)
    return f"{size(distance * 255)}/255" if in_levels else size(distance)


def lead(audit: Audit) -> Adversarial:
    """The attack to quote where one must stand for all."""
    return audit.attacks.get("l2") or next(iter(audit.attacks.values()))


def moves(*attacks: Adversarial) -> Counter[tuple[int, int]]:
    """How many examples went from each class to each other one."""
    return Counter(
        pair
        for adv in attacks
        if adv.labels is not None
        for pair in sorted(
            zip(adv.labels[adv.success].tolist(), adv.predicted[adv.success].tolist(), strict=True)
        )
    )


def attack_traces(audit: Audit) -> dict[str, Trace]:
    return {name: audit.traces[name] for name in audit.adversarial if name in audit.traces}


def _fooled(audit: Audit) -> Finding:
    x = lead(audit).inputs
    unit, units = ("pixel", x[0, 0].numel()) if x.ndim == 4 else ("feature", x[0].numel())
    medians = {name: median(adv.distance) for name, adv in audit.attacks.items() if name in NORMS}
    medians = {name: value for name, value in medians.items() if math.isfinite(value)}
    ways = []
    if "l0" in medians:
        ways.append(f"changing {size(math.ceil(medians['l0']))} of its {count(units, unit)}")
    if "linf" in medians:
        ways.append(f"shifting each {unit} by at most {spoken(audit, 'linf', medians['linf'])}")
    ways = ways or [f"a change of {NORMS[name]} size {size(value)}" for name, value in medians.items()]
    fooled = float(torch.stack([adv.success for adv in audit.attacks.values()]).any(0).double().mean())
    share = "All" if fooled == 1 else "None" if fooled == 0 else percent(fooled)
    detail = (
        f"The model is right on {percent(audit.accuracy)} of {count(len(audit.labels), 'test input')}. "
        f"{share} of the {len(x):,} that were attacked could be made to {goal(audit)}."
    )
    if medians.get("linf", 1) < 1 / 255 and spoken(audit, "linf", 0).endswith("/255"):
        detail += " Saving as an 8-bit image would undo so faint a change; --levels 256 allows for that."
    if not ways:
        caution = "" if audit.check.reliable else " The check failed, so that is no evidence of robustness."
        return Finding(
            "No attack fooled the model on more than half of the inputs.", detail + caution, "attacks"
        )
    return Finding(f"The typical input is misread after {', or after '.join(ways)}.", detail, "attacks")


def _within_budget(audit: Audit) -> Finding | None:
    if not (within := audit.summary()["budget"]):
        return None
    budget = f"{NORMS[within['norm']]} budget of {spoken(audit, within['norm'], within['size'])}"
    return Finding(
        f"Robust accuracy within an {budget} is {percent(within['robust_accuracy'])}.",
        "An input counts only if it resists APGD, targeted APGD, the gradient-free Square attack, "
        "and every other attack on this page.",
        "attacks",
    )


def _crossing(audit: Audit) -> Finding | None:
    traces = [audit.traces[name] for name in audit.attacks if name in audit.traces]
    if audit.confident is None or "confident" not in audit.traces:
        return _leaving("examples", traces) if traces else None
    found = _leaving("confident examples", [audit.traces["confident"]])
    detail = f"These are pushed to {_sure(audit.confident)} confidence. {found.detail}"
    if traces:
        crossed = float(torch.cat([path.crossing[path.traced] >= 0 for path in traces]).double().mean())
        detail += f" Of the examples that stop at the boundary, {percent(crossed)} leave their class."
    return found._replace(detail=detail)


def _leaving(subject: str, traces: list[Trace]) -> Finding:
    layers = traces[0].layer_titles
    crossing = torch.cat([path.crossing[path.traced] for path in traces])
    crossed = crossing[crossing >= 0].sort().values
    if 2 * len(crossed) < len(crossing):
        few = f"Only {percent(len(crossed) / len(crossing))}" if len(crossed) else "None"
        claim = f"{few} of the {subject} ever leave their class."
    else:
        half = int(crossed[(len(crossing) - 1) // 2])
        claim = f"Half of the {subject} have left their class by “{layers[half]}”"
        claim += f", layer {half + 1} of the {len(layers)} traced."
        if half == 0:
            claim = f"At least half of the {subject} are outside their class from “{layers[0]}” on."
        elif half == len(layers) - 1:
            claim = f"Most of the {subject} stay with their class until the last layer, “{layers[-1]}”."

    def own(paths: list[Trace], layer: int) -> str:
        return percent(float(torch.cat([path.ratio[path.traced, layer] for path in paths]).mean()))

    detail = f"The original class holds {own(traces, 0)} of their neighbours at “{layers[0]}”"
    detail += f" and {own(traces, -1)} at “{layers[-1]}”"
    noise = [path.controls["noise"] for path in traces if "noise" in path.controls]
    detail += f", against {own(noise, -1)} for random noise of the same size." if noise else "."
    return Finding(claim, detail, "layers")


def _sure(adv: Adversarial) -> str:
    return f"{100 * adv.settings['confidence']:g}%"


def _classes(audit: Audit) -> Finding | None:
    adv = lead(audit)
    assert adv.labels is not None
    sizes = {c: adv.distance[adv.labels == c] for c in adv.labels.unique().tolist()}
    medians = {c: median(values) for c, values in sizes.items() if len(values) >= FEWEST_PER_CLASS}
    if len(set(medians.values())) < 2 or not adv.success.any():
        return None
    weak, strong = (pick(medians, key=medians.__getitem__) for pick in (min, max))
    (source, target), times = moves(adv).most_common(1)[0]
    names = audit.classes
    return Finding(
        f"Class “{names[weak]}” is the easiest to fool, and “{names[strong]}” the hardest.",
        f"Their median {NORMS[NAMES[adv.norm]]} distances are {size(medians[weak])} and "
        f"{size(medians[strong])}. The commonest mistake turns “{names[source]}” into “{names[target]}” "
        f"({count(times, 'example')}).",
        "classes",
    )


def _rubbish(audit: Audit) -> Finding | None:
    if not audit.rubbish:
        return None
    rates = {name: float(junk.success.double().mean()) for name, junk in audit.rubbish.items()}
    sure = _sure(next(iter(audit.rubbish.values())))
    best = max(rates.values())
    how = "can be" if best >= 0.5 else "can sometimes be" if best else "was never"
    shares = listing(
        [f"{percent(rate)} of the time from {title(name).lower()}" for name, rate in rates.items()]
    )
    if best < 0.5 and not audit.check.reliable:
        shares += ", but the search follows gradients, which mislead here"
    claim = f"Noise {how} pushed to {sure} confidence in a chosen class."
    return Finding(claim, f"It worked {shares}.", "rubbish")


def _calibration(audit: Audit) -> Finding:
    fit = audit.calibration
    if fit.error_before < 0.01:
        claim = "On clean inputs, the model's confidence is close to its accuracy."
    elif 0.9 <= fit.temperature <= 1.1:
        claim = "On clean inputs, the model's confidence strays from its accuracy in both directions."
    else:
        claim = f"On clean inputs, the model is {'over' if fit.temperature > 1 else 'under'}confident."
    return Finding(
        claim,
        f"Confidence and accuracy differ by {100 * fit.error_before:.1f} points on average, and by "
        f"{100 * fit.error_after:.1f} with the logits divided by {size(fit.temperature)}, as they are "
        "everywhere else on this page.",
        "trust",
    )
