"""What to do next. Each recommendation follows from the audit's numbers, and has a command that does it."""

import math
from typing import NamedTuple

from advgeom.attacks.result import share
from advgeom.core.validation import near_chance
from advgeom.report.intervals import share_interval
from advgeom.report.words import NORMS, exactly, interval, percent
from advgeom.threat.norms import NAMES
from advgeom.workflows.audit.call import Call
from advgeom.workflows.audit.findings import (
    GOOD_ROBUST_ACCURACY,
    USEFUL_TIGHTNESS,
    has_unit_pixels,
    main_attack,
    possible_fall,
    quoted,
    typical_distances,
)
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.evaluation.verdict import Verdict

MOST = 4  # recommendations; a longer list is not read
MORE_EFFORT = 5  # times the audit's own
NOTABLE_FALL = 0.05  # the share by which distances may still fall, from which more effort is worth its time
NOTABLE_GAP = 0.05  # between robust and certified accuracy, from which more proofs are worth their time
NOTABLE_SHARE = 0.25  # of the perturbations, from which one feature is worth asking about
WIDE_INTERVAL = 0.15  # of the robust accuracy, which about 200 inputs narrow enough
# The options of `audit` that `harden` needs too: how to read the model and the data, and what is valid.
HARDEN_OPTIONS = (
    *("weights", "mean", "std", "output", "reject", "eot_samples", "dropout", "shape", "classes", "label"),
    *("bounds", "levels", "channel_axis", "units", "mask", "constraints"),
)


class Recommendation(NamedTuple):
    """One thing to do next.

    Attributes
    ----------
    action, reason
        What to do, and the numbers from which that follows.
    command
        A shell command that does it, from the folder where the audit ran. If only Python can pass some
        argument of the audit, such as a module, this is `python`.
    python
        The same as a call. An object that was passed to the audit stands under its parameter's name.
    """

    action: str
    reason: str
    command: str
    python: str


def recommendations(audit: Audit) -> list[Recommendation]:
    """List what to do next, the most urgent first."""
    topics = _effort, _budget, _levels, _feature, _harden, _samples, _proofs, _gate
    return list(filter(None, (topic(audit) for topic in topics)))[:MOST]


def _recommend(action: str, reason: str, job: str, call: Call) -> Recommendation:
    python = call.in_python(job)
    return Recommendation(action, reason, call.in_shell(job) if call.fits_a_shell else python, python)


def _call(audit: Audit) -> Call:
    """Return the audit's call. On a table it names the units, without which no budget is accepted."""
    call = audit.call or _rebuilt_call(audit)
    return call.changed(units=audit.rules.units) if audit.features and audit.rules.units != "custom" else call


def _rebuilt_call(audit: Audit) -> Call:
    """Rebuild the threat model of a result from version 0.1.0, which does not record its call."""
    given = {name: audit.settings.get(name) for name in ("target", "confidence", "levels")}
    if audit.standard is not None:
        given |= {"budget": audit.standard.budget, "norm": audit.standard.norm}
    return Call().changed(**{name: value for name, value in given.items() if value is not None})


def _threat(audit: Audit) -> tuple[float, float] | None:
    """Return the audit's budget and norm, or else a round budget near the median distance."""
    if audit.standard is not None:
        return audit.standard.budget, audit.standard.norm
    medians = {norm: size for norm, size in typical_distances(audit).items() if 0 < size < math.inf}
    if not medians:
        return None
    norm = list(medians)[-1]  # Linf if it was attacked, and then L2, as most defences are trained for those
    budget = float(f"{medians[norm]:.1g}")
    if norm == "linf" and has_unit_pixels(audit) and budget < 16 / 255:
        budget = math.ceil(255 * medians[norm]) / 255
    return budget, audit.attacks[norm].norm


def _effort(audit: Audit) -> Recommendation | None:
    if not Verdict.of(audit.check).trusted:
        action = "Attack harder before you rely on these numbers."
        reason = "The check is unreliable, so the true distances may be much smaller."
        if audit.rules.sentences and any(adv.failed.any() for adv in audit.attacks.values()):
            reason += " The rules may also leave some inputs no example at all."
        if audit.access == "gradients":
            reason += (
                " If it stays so, give a differentiable model as --surrogate, or a similar one as --twin."
            )
    elif audit.access != "gradients":
        action = "See whether more queries find nearer examples."
        reason = f"The attacks had only the model's {audit.access}, so the distances are loose upper bounds."
    elif (fall := possible_fall(audit)) >= NOTABLE_FALL:
        action = "Let the attacks search longer."
        reason = f"Independent starts disagree, so the distances may still fall by about {percent(fall)}."
    else:
        return None
    call = _call(audit).changed(effort=MORE_EFFORT * audit.settings["effort"])
    return _recommend(action, reason, "audit", call)


def _budget(audit: Audit) -> Recommendation | None:
    if audit.standard is not None or (threat := _threat(audit)) is None:
        return None
    budget, norm = threat
    reason = (
        "Without a budget, nothing says which distance is enough. Choose the largest change that should not "
        f"matter in your use. Within {NORMS[NAMES[norm]]} {exactly(budget)}, the accuracy is at most "
        f"{percent(share(audit.unfooled(budget, norm)))}."
    )
    call = _call(audit).changed(budget=budget, norm=norm)
    return _recommend("Measure robust accuracy within a budget.", reason, "audit", call)


def _levels(audit: Audit) -> Recommendation | None:
    distance = typical_distances(audit).get("linf", math.inf)
    if distance >= 1 / 255 or not has_unit_pixels(audit) or audit.settings["levels"]:
        return None
    reason = (
        f"The typical example moves a pixel by {quoted(audit, 'linf', distance)}, which saving as an 8-bit "
        "image would undo. If your inputs arrive as image files, only whole levels count."
    )
    return _recommend("Attack on 256 levels.", reason, "audit", _call(audit).changed(levels=256))


def _feature(audit: Audit) -> Recommendation | None:
    uses, call = audit.exploited, _call(audit)
    if len(uses) < 2 or uses[0].share < NOTABLE_SHARE or "constraints" in call.objects:
        return None
    reason = (
        f"It carries {percent(uses[0].share)} of a perturbation on average, and {percent(uses[0].changed)} "
        "of the examples change it. If an attacker cannot, fix it and see what is left. If one can, verify "
        "that column where the data enters."
    )
    action = f"Ask whether an attacker can change “{uses[0].feature}”."
    return _recommend(action, reason, "audit", call.fixing(uses[0].feature))


def _can_be_hardened(audit: Audit) -> bool:
    """Say whether `harden` takes the model, and the mask, which must hold for the training inputs too."""
    adv = main_attack(audit)
    mask = None if adv.constraints is None else adv.constraints.mask
    is_per_input = mask is not None and mask.ndim == adv.inputs.ndim and len(mask) > 1
    return audit.settings.get("trainable", True) and not (audit.settings.get("multi_label") or is_per_input)


def _harden(audit: Audit) -> Recommendation | None:
    if not _can_be_hardened(audit) or (threat := _threat(audit)) is None:
        return None
    budget, norm = threat
    accuracy = share(audit.unfooled(budget, norm))
    is_mismatched = near_chance(audit.test_answers.predicted, audit.test_answers.labels, len(audit.classes))
    if accuracy >= GOOD_ROBUST_ACCURACY or is_mismatched or norm == 0:  # There is no training against L0.
        return None
    reason = (
        f"Within {NORMS[NAMES[norm]]} {exactly(budget)}, the accuracy falls from {percent(audit.accuracy)} "
        f"to {percent(accuracy)} or less. This fine-tunes a copy of the model on adversarial examples, and "
        "compares the two. Expect it to cost some clean accuracy."
    )
    call = _call(audit).only(HARDEN_OPTIONS).changed(budget=budget, norm=norm)
    return _recommend("Train the model against these attacks.", reason, "harden", call)


def _samples(audit: Audit) -> Recommendation | None:
    if audit.robust is None or len(audit.test_answers) < 2 * len(audit):
        return None
    robust = share_interval(int(audit.robust.sum()), len(audit))
    if robust.high - robust.low < WIDE_INTERVAL:
        return None
    reason = f"From {len(audit):,} inputs, the robust accuracy is known only roughly ({interval(robust)})."
    call = _call(audit).changed(samples=min(4 * len(audit), len(audit.test_answers)))
    return _recommend("Audit more inputs.", reason, "audit", call)


def _proofs(audit: Audit) -> Recommendation | None:
    if audit.certificate is None or audit.standard is None or audit.robust is None:
        return None
    proven, robust = audit.certified_accuracy(audit.standard.budget), share(audit.robust)
    if robust - proven < NOTABLE_GAP or not audit.certificate.tightness() >= USEFUL_TIGHTNESS:
        return None
    reason = (
        f"{percent(robust)} of the inputs resisted the attacks, but only {percent(proven)} are proven safe. "
        "More work on the proofs can settle some of the others."
    )
    call = _call(audit)
    call = call.changed(certify=max(1, MORE_EFFORT * call.values.get("certify", 0)))
    return _recommend("Prove more of it.", reason, "audit", call)


def _gate(audit: Audit) -> Recommendation | None:
    gates = audit.settings.get("fail_under", {})
    if audit.standard is None or "robust_accuracy" in gates or not Verdict.of(audit.check).trusted:
        return None
    accuracy, _ = audit.gated("robust_accuracy")
    least = math.floor(100 * share_interval(accuracy * len(audit), len(audit)).low) / 100
    if not least:
        return None
    reason = (
        f"This fails a build if the robust accuracy drops from {percent(accuracy)} to below {least:.0%}, the "
        "low end of its 95% interval, or if the check turns unreliable."
    )
    call = _call(audit).changed(fail_under=gates | {"robust_accuracy": least})
    return _recommend("Keep it from getting worse.", reason, "audit", call)
