"""The stages that describe an audit's examples: rubbish beside them, the boundary, and the layers."""

from dataclasses import dataclass
from typing import Any

import torch

from advgeom.attacks import rubbish
from advgeom.attacks.result import Adversarial
from advgeom.core.rows import subset
from advgeom.manifold import Entanglement
from advgeom.response import Boundary, boundary_curvature
from advgeom.workflows.audit.neighbours import Neighbours
from advgeom.workflows.audit.options import AuditOptions
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.evaluation.evaluator import Evaluator
from advgeom.workflows.evaluation.plan import (
    ENTANGLED,
    ENTANGLED_IF_LARGE,
    TRACE_CONTROLS,
    TRACE_CONTROLS_IF_LARGE,
)
from advgeom.workflows.evaluation.threats import shared_by_all
from advgeom.workflows.evaluation.tracing import Traced, Tracing

NOISE_KINDS = ("uniform", "pixels")
DONORS = 1000  # training inputs that lend their pixels to noise; checking them all would take seconds
RUBBISH_STRIDE = 16  # 8-bit levels; longer steps save little more
TRACE_IMAGES = 32  # rows of each traced set that get projected images
TRACE_IMAGES_IF_LARGE = 4
# Maps get more examples and references than `ENTANGLED`, so that they show most of the audited inputs.
MAPPED = 500, 2000
MAPPED_IF_LARGE = 100, 500
SUBSET_NOTE = (
    "The data has {:,} of the model's {:,} classes, so the confident examples aim at the likeliest wrong "
    "class among those."
)


@dataclass(frozen=True)
class Geometry:
    """Those stages, for one classifier. Each returns nothing where the model does not allow it."""

    evaluator: Evaluator
    options: AuditOptions
    tracing: Tracing | None

    @property
    def shows_training(self) -> bool:
        """Whether the results may hold the values of training inputs, or blends of them."""
        return self.options.show_training or self.evaluator.setup.data.published

    @property
    def has_class_gradients(self) -> bool:
        """Whether there is a gradient toward each class, which rubbish and the boundary's normal need."""
        return self.evaluator.has_confidence_gradients and not self.evaluator.classifier.multi_label

    @property
    def measures_boundary(self) -> bool:
        """Whether the boundary's curvature is wanted, and can be measured."""
        return self.options.boundary and self.has_class_gradients

    @property
    def rubbish_count(self) -> int:
        """How many examples are grown from each kind of noise."""
        wanted = self.evaluator.plan.rubbish if self.options.rubbish is None else self.options.rubbish
        return wanted if self.has_class_gradients else 0

    def grow_rubbish(self) -> dict[str, Adversarial]:
        """Push each kind of noise to high confidence, under the rules that all inputs share."""
        evaluator, setup = self.evaluator, self.evaluator.setup
        options = shared_by_all(setup.attack_options, setup.inputs)
        # One kind of noise is pieced together from real inputs. The audited ones are in the results anyway.
        like: Any = setup.inputs[~setup.inputs.isnan().flatten(1).any(1)]
        if setup.data.published and options.bounds == (0, 1):
            size = len(setup.data.x_train)
            like = subset(setup.data.x_train, torch.arange(0, size, max(1, size // DONORS)))
        kinds: tuple[Any, ...] = NOISE_KINDS if self.rubbish_count and len(like) else ()
        return {
            kind: rubbish(
                evaluator.classifier,
                like,
                n=self.rubbish_count,
                start=kind,
                stride=RUBBISH_STRIDE,
                temperature=evaluator.temperature,
                bounds=options.bounds,
                levels=options.levels,
                constraints=options.constraints,
                seed=setup.options.seed,
            )
            for kind in kinds
        }

    def measure_boundaries(self, attacks: dict[str, Adversarial]) -> dict[str, Boundary]:
        """Measure the boundary's curvature at examples of each attack, or for a large model of one."""
        evaluator = self.evaluator
        names = list(attacks) if self.measures_boundary else []
        if evaluator.setup.large:
            names = ["l2"] if "l2" in names else names[:1]
        return {
            name: boundary_curvature(
                evaluator.classifier,
                attacks[name],
                samples=evaluator.plan.boundaries,
                seed=evaluator.setup.options.seed,
            )
            for name in names
        }

    def trace(self, sets: dict[str, Adversarial]) -> Traced:
        """Follow sets of examples through the layers."""
        if self.tracing is None:
            return Traced({}, [])
        large = self.evaluator.setup.large
        images = TRACE_IMAGES_IF_LARGE if large else TRACE_IMAGES
        traced = self.tracing.run(
            sets,
            controls=TRACE_CONTROLS_IF_LARGE if large else TRACE_CONTROLS,
            images=images if self.shows_training else 0,  # a projected image is a blend of training inputs
        )
        if "confident" not in sets or self.options.target is not None or not self.tracing.lacks_classes:
            return traced
        sizes = self.tracing.class_sizes
        note = SUBSET_NOTE.format(int(sizes.count_nonzero()), len(sizes))
        return Traced(traced.traces, [note, *traced.notes])

    def neighbours(self, audit: Audit) -> Neighbours | None:
        """Name the training inputs in an audit's traces, and hold the values of some if that is allowed."""
        shown = [
            path for name, path in audit.traces.items() if self.shows_training and name in audit.adversarial
        ]
        weakest_first = audit.nearest(next(iter(audit.attacks))).argsort(stable=True)
        return Neighbours.of(self.evaluator.setup.data, audit.traces, shown, weakest_first)

    def entangle(self, sets: dict[str, Adversarial]) -> Entanglement | None:
        """Measure at each layer how far the examples mix with clean inputs, and map them on request."""
        if self.tracing is None or not sets:
            return None
        usual, if_large = (MAPPED, MAPPED_IF_LARGE) if self.options.maps else (ENTANGLED, ENTANGLED_IF_LARGE)
        limit, references = if_large if self.evaluator.setup.large else usual
        return self.tracing.entangle(sets, references=references, limit=limit, maps=self.options.maps)
