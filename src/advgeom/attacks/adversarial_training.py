"""The inner maximisation of adversarial training."""

from dataclasses import replace

import torch
from torch import Tensor

from advgeom.attacks.method import iterate
from advgeom.attacks.pgd import PGD
from advgeom.attacks.run import AttackOptions, PlannedAttack
from advgeom.attacks.search import SearchModel
from advgeom.core.validation import Bounds, as_inputs, as_labels
from advgeom.models.borrowing import Model
from advgeom.models.classifier import open_classifier
from advgeom.models.optimised_copy import optimised_copy


def worst_case(
    model: Model, x: Tensor, y: Tensor, method: PGD, *, bounds: Bounds = (0, 1), seed: int = 0
) -> Tensor:
    """Return where one run of PGD ends for each input, fooled or not: what adversarial training learns from.

    Parameters
    ----------
    model, x, y, bounds, seed
        As in `attack`.
    method
        The attack, whose steps are all taken.

    Returns
    -------
    Tensor
        The perturbed inputs. They are no measure of robustness, since nothing judges them.

    Raises
    ------
    AdvgeomError
        If an argument is invalid, or `x` lies outside the bounds.
    """
    x = as_inputs(x)
    if not len(x):
        return x
    method = replace(method, keep="strongest")
    with open_classifier(model, x, seed=seed) as classifier:
        classifier = classifier.taken_as_plain()
        labels = as_labels(y, len(x), classifier.classes)
        planned = PlannedAttack(classifier, x, labels, method, AttackOptions(bounds=bounds, seed=seed))
        task = replace(planned.task(torch.arange(len(x))), search=SearchModel(optimised_copy(classifier)))
        points = task.threat.apply(task.clean, iterate(method, task).perturbation)
        return task.threat.unflatten(points).to(x).contiguous()
