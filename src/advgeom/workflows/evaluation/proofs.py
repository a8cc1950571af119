"""The audit's proofs: how much work they get, and how they use the attacks' examples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.attacks import Adversarial, Check
from advgeom.threat.norms import NAMES
from advgeom.verification import Certificate, UnsupportedModelError
from advgeom.verification.crown import estimated_work
from advgeom.verification.reading import read_graph
from advgeom.verification.run import BUDGET_WORK, RADIUS_WORK, ProofOptions, Verifier
from advgeom.verification.search import CROWN_TRIALS, FIRST_SHARE, Method
from advgeom.workflows.evaluation.evaluator import Evaluator

# By default the proofs take about a fifth of an audit's time. For each input that is this much work ...
WORK_PER_NODE = 1.2e7  # ... for each node of the graph, since the trace grows with the layers too,
WORK_PER_PRODUCT = 600  # ... and this much for each multiplication in a pass of the model.
LEAST_WORK = 1e10  # for all inputs together, so that a small audit is not left with next to none
BUDGET_SHARE = 2  # times that work, for the inputs that a budget leaves open; its attacks take long too
LEAST_TRIALS = 0.7  # of CROWN that an input's work must pay for, or there are no proofs
USUAL_TRIALS = 4  # with fewer, some inputs first show where the others should begin
PILOT_INPUTS = 12
LEAST_FIRST_SHARE = 0.01
BRANCHING_WORK = 1e9  # for one input, below which branching would spend it all on setting up
LARGEST_ROW_BYTES = 1 << 19  # of one input's activations; a larger model is not even read by default
TOO_COSTLY = "proofs would take long on this model; --certify 0.05 runs them anyway"


class Proofs(NamedTuple):
    """A certificate with one row for each audited input, or else the reason why there is none."""

    certificate: Certificate | None
    reason: str | None = None


def proven_safe(certificates: Iterable[Certificate | None], attacked: Tensor) -> Tensor:
    """Mark the attacked inputs that no valid change can fool, as happens under narrow constraints."""
    safe = torch.zeros_like(attacked)
    for certificate in certificates:
        if certificate is not None:
            safe |= certificate.radius == math.inf
    return safe[attacked]


def extend_check(check: Check, attacks: Mapping[str, Adversarial], safe: Tensor) -> Check:
    """Extend the verdict of a check to every input of some attacks.

    `safe` marks the inputs that are proven to have no example, where no attack can have failed.
    """
    if safe.all():
        return check
    return check.covering({name: adv[~safe] for name, adv in attacks.items()} if safe.any() else attacks)


def prove(
    evaluator: Evaluator,
    found: Sequence[Adversarial],
    norm: float,
    budget: float | None,
    effort: float | None,
) -> Proofs:
    """Certify the audited inputs, if the model and the norm allow it.

    `found` holds the attacks on the attacked inputs. `effort` is as in `certify`, or None by default.
    """
    if effort == 0:
        return Proofs(None, "proofs were switched off")
    if not evaluator.has_gradients:
        return Proofs(None, "proofs need the weights of a network")
    if norm == 0:
        return Proofs(None, "proofs need an attack in Linf, L2 or L1")
    if effort is None and evaluator.classifier.row_bytes > LARGEST_ROW_BYTES:
        return Proofs(None, "the model is too large for proofs by default")
    setup = evaluator.setup
    try:
        graph = read_graph(evaluator.classifier)
        verifier = Verifier(evaluator.classifier, graph, ProofOptions(norm=norm), setup.attack_options)
        examples = _nearest_examples(evaluator, found, norm)
        return _certify(verifier, setup.inputs, setup.labels, examples, budget, effort)
    except UnsupportedModelError as error:
        return Proofs(None, f"the model is beyond the verifier: {error.reason}")


def _certify(
    verifier: Verifier,
    x: Tensor,
    labels: Tensor,
    examples: Tensor,
    budget: float | None,
    effort: float | None,
) -> Proofs:
    """Seek each input's radius, and then a verdict for those whose bracket holds the budget."""
    graph = verifier.graph
    trial = estimated_work(graph)
    work = max(
        WORK_PER_NODE * len(graph.nodes) + WORK_PER_PRODUCT * graph.products[graph.output],
        LEAST_WORK / len(x),
    )
    if effort is None and work < LEAST_TRIALS * trial:
        return Proofs(None, TOO_COSTLY)
    options = replace(verifier.options, effort=effort or 1)
    if effort is None:
        trials = min(CROWN_TRIALS, round(work / trial))
        options = replace(_spending(options, work, RADIUS_WORK), crown_trials=trials)
        if trials < USUAL_TRIALS:
            options = replace(options, first_share=_usual_share(verifier, x, labels, examples))
    radii = replace(verifier, options=options).run(x, labels, examples)
    if budget is None:
        return Proofs(radii)
    radii = replace(radii, budget=budget)
    rows = (~radii.verified & ~radii.falsified).nonzero()[:, 0]
    if not len(rows):
        return Proofs(radii)
    options = replace(options, budget=budget)
    if effort is None:
        options = _spending(options, BUDGET_SHARE * work * len(x) / len(rows), BUDGET_WORK)
    verdicts = (
        replace(verifier, options=options).select(rows, x).run(x[rows], labels[rows], radii.examples[rows])
    )
    return Proofs(radii.tightened(rows, verdicts))


def _usual_share(verifier: Verifier, x: Tensor, labels: Tensor, examples: Tensor) -> float:
    """Measure on a few inputs what share of the distance to an example CROWN can prove."""
    rows = slice(None, None, math.ceil(len(x) / PILOT_INPUTS))
    pilot = replace(verifier, options=replace(verifier.options, method="crown"))
    tightness = pilot.select(rows, x).run(x[rows], labels[rows], examples[rows]).tightness()
    return FIRST_SHARE if math.isnan(tightness) else max(tightness, LEAST_FIRST_SHARE)


def _spending(options: ProofOptions, work: float, at_full_effort: float) -> ProofOptions:
    """Choose the method and effort that spend some work on each input."""
    method: Method = "branch-and-bound" if work >= BRANCHING_WORK else "crown"
    return replace(options, effort=work / at_full_effort, method=method)


def _nearest_examples(evaluator: Evaluator, found: Sequence[Adversarial], norm: float) -> Tensor:
    """Return each audited input's nearest example in a norm, or the input itself if it has none."""
    nearest = torch.stack([adv.distances[NAMES[norm]] for adv in found]).argmin(0)
    examples = evaluator.setup.inputs.clone()
    attacked = evaluator.attacked.nonzero()[:, 0]
    for index, adv in enumerate(found):
        examples[attacked[nearest == index]] = adv.examples[nearest == index]
    return examples
