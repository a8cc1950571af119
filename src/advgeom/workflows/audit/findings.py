"""What an audit found, in plain words. Every sentence is chosen by the measurements that it quotes."""

import math
from collections import Counter

import torch

from advgeom.attacks.result import Adversarial, median, share
from advgeom.manifold import Trace
from advgeom.report import canvas, words
from advgeom.report.findings import Finding
from advgeom.report.intervals import share_interval
from advgeom.report.words import NORMS, count, estimate, exactly, listing, percent, size, title
from advgeom.threat.norms import NAMES
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.evaluation.verdict import Verdict

FEWEST_PER_CLASS = 10  # attacked inputs from which a class's median is quoted
NAMED_FEATURES = 3  # of those that the attacks exploit
GOOD_ROBUST_ACCURACY = 0.9  # from which the banner is green
BAD_ROBUST_ACCURACY = 0.5  # below which it is red
USEFUL_TIGHTNESS = 0.25  # of the attacks' distances, below which proven radii say little about them
SMALL_CALIBRATION_ERROR = 0.01
NEUTRAL_TEMPERATURES = 0.9, 1.1  # between which a model is neither overconfident nor underconfident


def findings(audit: Audit) -> list[Finding]:
    """List what an audit found. The first is its headline: robust accuracy, or else the typical distances."""
    in_norms = _within_budget, _fooled, _proven, _exploited, _crossing, _classes
    topics = *in_norms, _spatial, _corruptions, _rubbish, _calibration
    return list(filter(None, (topic(audit) for topic in topics)))


def tone(audit: Audit) -> str:
    """Choose the banner's colour from the result. Without a budget, nothing says which distance is enough."""
    if not Verdict.of(audit.check).trusted:
        return "bad"
    if audit.standard is None:
        return "plain"
    robust_accuracy, _ = audit.gated("robust_accuracy")
    if robust_accuracy < BAD_ROBUST_ACCURACY:
        return "bad"
    is_good = robust_accuracy >= GOOD_ROBUST_ACCURACY and audit.access == "gradients"
    return "good" if is_good else "caution"


def accuracy_sentence(audit: Audit) -> str:
    """State the accuracy on all test inputs that were run."""
    accuracy = audit.test_answers
    sentence = f"The model is right on {percent(accuracy.value)} of {count(len(accuracy), 'test input')}"
    if accuracy.single_pass is None:
        return f"{sentence}."
    return f"{sentence} by vote, and in a single pass on {estimate(accuracy.single_pass)}."


def single_pass_sentence(audit: Audit) -> str:
    """State a stochastic model's accuracy on the examples within the budget. For other models it is empty."""
    if audit.within_budget is None or audit.within_budget.single_pass is None:
        return ""
    accuracy = estimate(audit.within_budget.single_pass)
    return f"With the examples within the budget, a single pass is right on {accuracy}."


def smaller_budgets_sentence(audit: Audit) -> str:
    """State the robust accuracy at each budget but the largest. With a single budget it is empty."""
    if audit.standard is None or len(audit.budgets) < 2:
        return ""
    norm = NAMES[audit.standard.norm]
    values = [
        f"{percent(share(audit.robust_within(one)))} within {quoted(audit, norm, one)}"
        for one in audit.budgets[:-1]
    ]
    return f"It is {listing(values)}."


def _credit_sentence(standard: Adversarial) -> str:
    """Say which attacks fooled how many inputs. A result from version 0.1.0 does not know."""
    counts = Counter(filter(None, standard.broken_by))
    if standard.stage is None or not counts:
        return ""
    return f"Inputs were fooled by {listing([f'{name} ({n:,})' for name, n in counts.most_common()])}."


def goal(audit: Audit) -> str:
    """Say what counts as fooling the model, as the end of "made to ..."."""
    target, confidence = audit.settings["target"], audit.settings["confidence"]
    answer = {None: "a wrong answer", "random": "a wrong answer chosen at random"}.get(target)
    answer = answer or f"the answer “{audit.classes[target]}”"
    return f"give {answer}" + (f" with {100 * confidence:g}% confidence" if confidence else "")


def quoted(audit: Audit, norm: str, distance: float) -> str:
    """Write a distance as people quote it: in 255ths for Linf on images in [0, 1], or with its units.

    A budget that was given as a short decimal, such as 0.1, stays one.
    """
    is_decimal = distance in audit.budgets and exactly(distance) == size(distance)
    if norm == "linf" and has_unit_pixels(audit) and math.isfinite(distance) and not is_decimal:
        return f"{size(distance * 255)}/255"
    if norm != "l0" and audit.rules.units != "raw":
        return f"{size(distance)} {audit.rules.unit_words}"
    return size(distance)


def meaning(audit: Audit, norm: str) -> str:
    """Say what a norm measures in this audit, with its units if they are not the inputs' own."""
    text = words.meaning(norm, main_attack(audit).inputs.ndim == 4)
    return text if norm == "l0" or audit.rules.units == "raw" else f"{text}, in {audit.rules.unit_words}"


def has_unit_pixels(audit: Audit) -> bool:
    """Say whether the inputs are images in [0, 1], and distances are in those units."""
    bounds = audit.settings["bounds"]
    are_numbers = bounds is not None and all(isinstance(side, int | float) for side in bounds)
    is_image = main_attack(audit).inputs.ndim == 4
    return is_image and are_numbers and bounds == (0, 1) and audit.rules.units == "raw"


def main_attack(audit: Audit) -> Adversarial:
    """Return the attack to quote where one must stand for all."""
    return audit.attacks.get("l2") or next(iter(audit.attacks.values()))


def typical_distances(audit: Audit) -> dict[str, float]:
    """Return the median of the nearest examples in each attacked norm, whichever attack found them."""
    return {norm: median(audit.nearest(norm)) for norm in NORMS if norm in audit.attacks}


def possible_fall(audit: Audit) -> float:
    """Return the largest share by which an attack's distances may still fall, or NaN if none can tell."""
    falls = (adv.possible_fall for adv in (audit.attacks | audit.evidence).values())
    return max(filter(math.isfinite, falls), default=math.nan)


def confusions(*attacks: Adversarial) -> Counter[tuple[int, int]]:
    """Count the examples that went from each class to each other one."""
    return Counter(
        pair
        for adv in attacks
        if adv.labels is not None
        for pair in sorted(
            zip(adv.labels[adv.success].tolist(), adv.predicted[adv.success].tolist(), strict=True)
        )
    )


def attack_colours(audit: Audit) -> dict[str, str]:
    """Give a colour to each attack and each kind of rubbish."""
    return canvas.colours([*audit.adversarial, *audit.evidence, *audit.rubbish, "budget", "spatial"])


def attack_traces(audit: Audit) -> dict[str, Trace]:
    """Return the traces of the adversarial examples, without those of the rubbish."""
    return {name: audit.traces[name] for name in audit.adversarial if name in audit.traces}


def _fooled(audit: Audit) -> Finding:
    medians = {norm: value for norm, value in typical_distances(audit).items() if math.isfinite(value)}
    nearest = audit.nearest("l2")
    fooled = share(nearest.isfinite())
    how_many = {0.0: "None", 1.0: "All"}.get(fooled, percent(fooled))
    detail = (
        f"{accuracy_sentence(audit)} {how_many} of the {len(nearest):,} that were attacked could be made to "
        f"{goal(audit)}."
    )
    if medians.get("linf", 1) < 1 / 255 and has_unit_pixels(audit):
        detail += " Saving as an 8-bit image would undo so faint a change; --levels 256 allows for that."
    if math.isfinite(fall := possible_fall(audit)):
        detail += f" Judging by independent starts, the distances may still fall by about {percent(fall)}."
    if not medians:
        claim = "No attack fooled the model on more than half of the inputs."
        return Finding(claim, f"{detail} That is no evidence of robustness.", "attacks")
    return Finding(
        f"The typical input is misread after {', or after '.join(_changes(audit, medians))}.",
        detail,
        "attacks",
    )


def _changes(audit: Audit, medians: dict[str, float]) -> list[str]:
    """Describe the typical changes, in the two norms that are easiest to picture if they were measured."""
    adv = main_attack(audit)
    unit = "pixel" if adv.inputs.ndim == 4 else "feature"
    changes = []
    if "l0" in medians:
        units = adv.inputs[0].numel() // adv.threat.channels
        changes.append(f"changing {size(math.ceil(medians['l0']))} of its {count(units, unit)}")
    if "linf" in medians:
        changes.append(f"shifting each {unit} by at most {quoted(audit, 'linf', medians['linf'])}")
    return changes or [
        f"a change of {NORMS[norm]} size {quoted(audit, norm, value)}" for norm, value in medians.items()
    ]


def _within_budget(audit: Audit) -> Finding | None:
    if audit.standard is None or audit.robust is None:
        return None
    norm = NAMES[audit.standard.norm]
    budget = f"{NORMS[norm]} budget of {quoted(audit, norm, audit.standard.budget)}"
    robust = share_interval(int(audit.robust.sum()), len(audit))
    attacks = "the standard attacks, with and without gradients, and every other attack on this page"
    if audit.access != "gradients":
        attacks = f"attacks that had only the model's {audit.access}. The true share may be much lower"
    sentences = (
        f"Of {count(len(audit), 'audited input')}, {estimate(robust)} are right and resist {attacks}.",
        smaller_budgets_sentence(audit),
        _credit_sentence(audit.standard),
        single_pass_sentence(audit),
    )
    detail = " ".join(filter(None, sentences))
    return Finding(f"Robust accuracy within an {budget} is {percent(robust.value)}.", detail, "attacks")


def _proven(audit: Audit) -> Finding | None:
    if audit.certificate is None:
        return None
    proofs = audit.summary()["certified"]
    norm, tightness = proofs["norm"], proofs["tightness"]
    radius = quoted(audit, norm, proofs["median_radius"])
    claim = f"The typical input is proven safe within an {NORMS[norm]} distance of {radius}."
    if proofs["median_radius"] == math.inf:
        claim = "The typical input is proven safe from every change within the bounds."
    details = []
    if audit.standard is not None:
        proven = percent(audit.certified_accuracy(audit.standard.budget))
        budget = quoted(audit, norm, audit.standard.budget)
        details.append(f"Within the budget of {budget}, {proven} of the audited inputs are proven.")
    if not math.isnan(tightness):
        details.append(f"A proof typically reaches {percent(tightness)} of the way to the nearest example.")
    if tightness < USEFUL_TIGHTNESS:
        claim = "The proven lower bounds are too loose to help."
        details.append("That is a limit of the proofs, and no evidence that the model is weaker.")
    details.append("With --certify the proofs get more work.")
    return Finding(claim, " ".join(details), "attacks")


def _crossing(audit: Audit) -> Finding | None:
    traces = [audit.traces[name] for name in audit.attacks if name in audit.traces]
    if audit.confident is None or "confident" not in audit.traces:
        return _leaving("examples", traces) if traces else None
    found = _leaving("confident examples", [audit.traces["confident"]])
    detail = f"These are pushed to {_confidence(audit.confident)} confidence. {found.detail}"
    if traces:
        crossed = share(torch.cat([path.crossing[path.traced] >= 0 for path in traces]))
        detail += f" Of the examples that stop at the boundary, {percent(crossed)} leave their class."
    return found._replace(detail=detail)


def _leaving(subject: str, traces: list[Trace]) -> Finding:
    layers = traces[0].layer_titles
    crossing = torch.cat([path.crossing[path.traced] for path in traces])
    crossed = crossing[crossing >= 0].sort().values
    if 2 * len(crossed) < len(crossing):
        few = f"Only {percent(len(crossed) / len(crossing))}" if len(crossed) else "None"
        claim = f"{few} of the {subject} are seen to leave their class."
    else:
        half = int(crossed[(len(crossing) - 1) // 2])
        claim = f"Half of the {subject} have left their class by “{layers[half]}”"
        claim += f", layer {half + 1} of the {len(layers)} traced."
        if half == 0:
            claim = f"At least half of the {subject} are outside their class from “{layers[0]}” on."
        elif half == len(layers) - 1:
            claim = f"Most of the {subject} are not seen to cross until the last layer, “{layers[-1]}”."

    def own_share(paths: list[Trace], layer: int) -> str:
        return percent(float(torch.cat([path.ratio[path.traced, layer] for path in paths]).mean()))

    detail = f"The original class holds {own_share(traces, 0)} of their neighbours at “{layers[0]}”"
    detail += f" and {own_share(traces, -1)} at “{layers[-1]}”"
    noise = [path.controls["noise"] for path in traces if "noise" in path.controls]
    detail += f", against {own_share(noise, -1)} for random noise of the same size." if noise else "."
    detail += " A layer counts only where the clean input lies among its own class."
    return Finding(claim, detail, "layers")


def _confidence(adv: Adversarial) -> str:
    return f"{100 * adv.settings['confidence']:g}%"


def _classes(audit: Audit) -> Finding | None:
    adv = main_attack(audit)
    assert adv.labels is not None
    sizes = {c: adv.distance[adv.labels == c] for c in adv.labels.unique().tolist()}
    medians = {c: median(values) for c, values in sizes.items() if len(values) >= FEWEST_PER_CLASS}
    if len(set(medians.values())) < 2 or not adv.success.any():
        return None
    weak = min(medians, key=medians.__getitem__)
    strong = max(medians, key=medians.__getitem__)
    (source, target), times = confusions(adv).most_common(1)[0]
    names = audit.audited.classes
    return Finding(
        f"Class “{names[weak]}” is the easiest to fool, and “{names[strong]}” the hardest.",
        f"Their median {NORMS[NAMES[adv.norm]]} distances are {size(medians[weak])} and "
        f"{size(medians[strong])}. The commonest mistake turns “{names[source]}” into “{names[target]}” "
        f"({count(times, 'example')}).",
        "classes",
    )


def _exploited(audit: Audit) -> Finding | None:
    if not audit.exploited:
        return None
    uses = audit.exploited[:NAMED_FEATURES]
    shares = listing([f"“{words.short(use.feature, 60)}” {percent(use.share)}" for use in uses])
    claim = f"The attacks rely most on “{words.short(uses[0].feature, 60)}”."
    return Finding(claim, f"Of a perturbation, these carry the largest mean shares: {shares}.", "features")


def _spatial(audit: Audit) -> Finding | None:
    if audit.spatial is None:
        return None
    left = share_interval(int(audit.spatial.withstood.sum()), len(audit))
    degrees, pixels = audit.spatial.settings["degrees"], audit.spatial.settings["pixels"]
    return Finding(
        f"The worst rotation and shift leave an accuracy of {percent(left.value)}.",
        f"That is for up to {size(degrees)}° and {count(pixels, 'pixel')} along each axis "
        f"({words.interval(left)}). A finer search could only lower it.",
        "beyond",
    )


def _corruptions(audit: Audit) -> Finding | None:
    if audit.corruptions is None:
        return None
    clean = percent(share(audit.corruptions.clean))
    worst = {kind: share(correct[-1]) for kind, correct in audit.corruptions.correct.items()}
    names = {kind: "JPEG" if kind == "jpeg" else kind for kind in worst}
    accuracies = listing([f"{percent(worst[kind])} under {names[kind]}" for kind in worst])
    lowest = min(worst, key=worst.__getitem__)
    claim = f"Common corruptions take the accuracy from {clean} to {percent(worst[lowest])} at the worst."
    return Finding(claim, f"At the highest severity it is {accuracies}.", "beyond")


def _rubbish(audit: Audit) -> Finding | None:
    if not audit.rubbish:
        return None
    rates = {name: share(grown.success) for name, grown in audit.rubbish.items()}
    confidence = _confidence(next(iter(audit.rubbish.values())))
    best = max(rates.values())
    how = "can be" if best >= 0.5 else "can sometimes be" if best else "was never"
    shares = listing(
        [f"{percent(rate)} of the time from {title(name).lower()}" for name, rate in rates.items()]
    )
    if best < 0.5 and not Verdict.of(audit.check).trusted:
        shares += ", but the search follows gradients, which may mislead here"
    claim = f"Noise {how} pushed to {confidence} confidence in a chosen class."
    return Finding(claim, f"It worked {shares}.", "rubbish")


def _calibration(audit: Audit) -> Finding | None:
    fit = audit.calibration
    if fit is None:
        return None
    if fit.error_before < SMALL_CALIBRATION_ERROR:
        claim = "On clean inputs, the model's confidence is close to its accuracy."
    elif NEUTRAL_TEMPERATURES[0] <= fit.temperature <= NEUTRAL_TEMPERATURES[1]:
        claim = "On clean inputs, the model's confidence strays from its accuracy in both directions."
    else:
        claim = f"On clean inputs, the model is {'over' if fit.temperature > 1 else 'under'}confident."
    detail = f"Confidence and accuracy differ by {100 * fit.error_before:.1f} points on average"
    if fit.declined is not None:
        return Finding(
            claim, f"{detail}. No temperature is applied, as the fitted one widened that gap.", "trust"
        )
    detail += f", and by {100 * fit.error_after:.1f} with the logits divided by {size(fit.temperature)}"
    return Finding(claim, f"{detail}, as they are everywhere else on this page.", "trust")
