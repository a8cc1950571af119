"""The attacks that `neurons` draws over the contours: on single neurons, and on the whole classifier."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import excerpt
from advgeom.data import Data
from advgeom.models.classifier import OpenClassifier, open_classifier
from advgeom.response import AttackPaths, classifier_attack, curvature, neuron_attack, project_paths
from advgeom.response.open_response import OpenResponse
from advgeom.response.planes import axes
from advgeom.workflows.neurons.preferences import Preferences
from advgeom.workflows.neurons.subject import Subject

MAP_POINTS = 30  # along each side of a map, as in the planes that are fitted
NEURON_PATHS = 8  # two rows of maps in the report
NEURON_STEPS = 40
NEURON_STEP_SIZE = 0.035  # in plane units, so that a path covers about a third of its map
ONSET_LEVEL = 0.15  # the share of a plane's range at which a path starts, where the neuron has a gradient
FARTHEST_START = 1.5  # in plane units, which leaves a path room inside the map
SAME_DIRECTION = 0.99  # the cosine above which two preferred stimuli span no useful plane
CLASSIFIER_PATHS = 4  # one row of maps in the report
CANDIDATES = 32  # test inputs among which that many are sought that the model classifies correctly
CLASSIFIER_STEP_SIZE = 0.002  # of the data's range: small enough for the paths to look smooth


class ClassifierPaths(NamedTuple):
    """Attacks on the whole classifier, and the names of the two classes that each goes between."""

    paths: AttackPaths
    moves: list[tuple[str, str]]


def attack_neurons(
    response: OpenResponse,
    units: Tensor,
    preferences: Preferences,
    quadrature: Tensor | None,
    centre: Tensor | None,
    seed: int,
) -> AttackPaths:
    """Attack the first neurons that respond, each in the plane that it shares with its most similar neuron.

    A phase-invariant neuron's plane holds its second phase instead, the row of `quadrature`. A path starts
    one unit off the preferred axis, where the neuron begins to respond.
    """
    rows = preferences.responsive.argsort(descending=True, stable=True)[:NEURON_PATHS]
    preferred, scale = preferences.preferred[rows], preferences.scale
    other = _most_similar(preferred, preferences.pool, seed)
    if quadrature is not None:
        second_phase = quadrature[rows].to(other)
        other = second_phase.where(second_phase.any(1, keepdim=True), other.flatten(1)).reshape(other.shape)
    planes = units[rows], preferred, other
    onset = curvature(response, *planes, scale, centre=centre, level=ONSET_LEVEL, outermost=True, seed=seed)
    along = onset.contour.sum(1).nan_to_num(1).clamp(-FARTHEST_START, FARTHEST_START)  # the contour at y = 1
    frames = axes(preferred, other)
    start = (scale * (along[:, None] * frames[:, 0] + frames[:, 1])).reshape(preferred.shape).to(preferred)
    if centre is not None:
        start = start + centre.to(start)
    step_size = NEURON_STEP_SIZE * scale
    paths = neuron_attack(response, units[rows], start, step_size=step_size, steps=NEURON_STEPS, seed=seed)
    return project_paths(response, *planes, paths, scale, centre=centre, points=MAP_POINTS, seed=seed)


def attack_classifier(
    response: OpenResponse,
    subject: Subject,
    preferences: Preferences,
    batch_size: int | None,
    seed: int,
) -> ClassifierPaths | None:
    """Make the paper's Figure 6, or return None if the model does not classify the data.

    Each path is drawn in the plane of the neuron whose response rises most along it, and the one whose
    response falls most. In a deep layer that plane passes through the clean input.
    """
    data, units, pool = subject.stimuli.labelled, preferences.pool_units, preferences.pool
    if data is None or len(units) < 2 or subject.in_colour:
        return None
    with ExitStack() as stack:
        try:
            opening = open_classifier(subject.model, data.x_test[:4], batch_size=batch_size, seed=seed)
            classifier = stack.enter_context(opening)
        except AdvgeomError:  # its output holds no class scores
            return None
        attacked = _attack_test_inputs(classifier, data) if classifier.classes == len(data.classes) else None
    if attacked is None:
        return None
    paths, moves = attacked
    paths = paths.reshape(len(paths), -1, *response.shape)
    change = (response(paths[:, -1]) - response(paths[:, 0])).cpu()[:, units]
    rising = change.argmax(1)
    falling = change.scatter(1, rising[:, None], torch.inf).argmin(1)
    planes = units[rising], pool[rising], pool[falling]
    centre = paths[:, 0] if subject.input_weights is None else None
    projected = project_paths(response, *planes, paths, centre=centre, points=MAP_POINTS, seed=seed)
    return ClassifierPaths(projected, moves)


def _most_similar(preferred: Tensor, pool: Tensor, seed: int) -> Tensor:
    """Return the nearest stimulus in `pool` that spans a plane with each preferred one, or else noise."""
    cosines = preferred.flatten(1).double() @ pool.flatten(1).double().T
    usable = (cosines.abs() <= SAME_DIRECTION) & pool.flatten(1).any(1)
    nearest = cosines.where(usable, -torch.inf).argmax(1)
    noise = torch.randn(preferred.shape, generator=torch.Generator().manual_seed(seed))
    alone = ~usable.any(1)
    return pool[nearest].index_put((alone,), noise[alone].to(pool))


def _attack_test_inputs(
    classifier: OpenClassifier, data: Data
) -> tuple[Tensor, list[tuple[str, str]]] | None:
    """Move a few correctly classified inputs toward their second most likely class, if there are any.

    The result is the iterates up to the last one that moves, and the names of each input's two classes.
    """
    rows = torch.randperm(len(data.x_test))[:CANDIDATES]
    correct = classifier.predict(data.x_test[rows]).cpu() == data.y_test[rows].cpu()
    rows = rows[correct][:CLASSIFIER_PATHS]
    if not len(rows):
        return None
    x, labels = data.x_test[rows], data.y_test[rows].cpu()
    targets = classifier.logits(x).cpu().scatter(1, labels[:, None], -torch.inf).argmax(1)
    seen = excerpt(data.x_test), x  # an excerpt of inputs on disk may miss the extremes of `x`
    low = min(float(part.min()) for part in seen)
    high = max(float(part.max()) for part in seen)
    step_size = CLASSIFIER_STEP_SIZE * (high - low) or 1
    paths = classifier_attack(classifier, x, targets, step_size=step_size, bounds=(low, high))
    moving_steps = int(paths.diff(dim=1).flatten(2).any(2).any(0).sum())
    moves = [
        (data.classes[label], data.classes[target]) for label, target in zip(labels, targets, strict=True)
    ]
    return paths[:, : max(1, moving_steps) + 1], moves
