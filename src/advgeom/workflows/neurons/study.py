"""The experiments on one population of neurons, in their order."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from advgeom.loading.models import LoadedModel
from advgeom.response import Curvature, Selectivity, curvature, population_curvature, selectivity
from advgeom.response.gratings import image_shape
from advgeom.response.open_response import OpenResponse, open_response
from advgeom.runtime.stages import Stages
from advgeom.workflows.neurons.options import PlaneOptions
from advgeom.workflows.neurons.paths import attack_classifier, attack_neurons
from advgeom.workflows.neurons.preferences import Frame, Preferences, find_preferences
from advgeom.workflows.neurons.result import PICTURED, Neurons
from advgeom.workflows.neurons.subject import Subject


@dataclass(frozen=True, kw_only=True)
class Study:
    """What every population of one run goes through.

    Attributes
    ----------
    frame
        The blank and the scale.
    test_input
        The input on which the planes are centred, or None to centre them on the blank.
    planes, position, battery, batch_size, seed
        As for `neurons`.
    """

    frame: Frame
    test_input: Tensor | None
    planes: PlaneOptions
    position: str
    battery: bool
    batch_size: int | None
    seed: int

    def run(self, name: str, loaded: LoadedModel, subject: Subject, stage: Stages) -> Neurons:
        """Measure the neurons of one layer of the model `name`."""
        stimuli, seed = subject.stimuli, self.seed
        with open_response(subject.response, stimuli.examples, "data", self.batch_size, seed) as (
            response,
            _,
        ):
            with stage("Finding preferred stimuli"):
                preferences = find_preferences(response, subject, self.frame, seed)
                centre = (
                    preferences.blank if self.test_input is None else self.test_input.reshape(stimuli.shape)
                )
            with stage("Measuring selectivity"):
                selective = self._selectivity(response, subject, preferences)
                quadrature = None if selective is None else selective.quadrature
            with stage("Measuring curvature"):
                planes = self._planes(response, subject, preferences, centre)
                phase_planes = self._phase_planes(response, subject, preferences, quadrature, centre)
            with stage("Attacking"):
                paths = attack_neurons(response, subject.units, preferences, quadrature, centre, seed)
                whole = attack_classifier(response, subject, preferences, self.batch_size, seed)
        return Neurons(
            model=name,
            layer=subject.layer,
            data=stimuli.name,
            width=response.neurons,
            units=subject.units,
            preferred=preferences.preferred,
            curvature=planes,
            phase_planes=phase_planes,
            selectivity=selective,
            strongest=_strongest_inputs(subject, selective),
            paths=paths,
            classifier_paths=None if whole is None else whole.paths,
            classifier_moves=[] if whole is None else whole.moves,
            notes=[*loaded.notes, *_notes(subject, preferences), *response.runner.notes],
            seconds=stage.seconds,
            settings=self._settings(loaded, subject),
        )

    def _planes(
        self, response: OpenResponse, subject: Subject, preferences: Preferences, centre: Tensor | None
    ) -> Curvature:
        """Fit each neuron's contours in planes toward other neurons, and in random planes."""
        return population_curvature(
            response,
            subject.units,
            preferences.preferred,
            preferences.scale,
            others=preferences.pool,
            planes=self.planes.count,
            centre=centre,
            seed=self.seed,
            outermost=True,
        )

    def _phase_planes(
        self,
        response: OpenResponse,
        subject: Subject,
        preferences: Preferences,
        quadrature: Tensor | None,
        centre: Tensor | None,
    ) -> Curvature | None:
        """Fit the closed contour of each phase-invariant neuron in the plane of its two phases."""
        if quadrature is None or not quadrature.any():
            return None
        rows = quadrature.any(1)
        first = preferences.preferred[rows]
        planes = subject.units[rows], first, quadrature[rows].reshape(first.shape)
        return curvature(response, *planes, preferences.scale, centre=centre, outermost=True, seed=self.seed)

    def _selectivity(
        self, response: OpenResponse, subject: Subject, preferences: Preferences
    ) -> Selectivity | None:
        """Show gratings and real inputs. The result is None without data, unless the inputs are images."""
        inputs = subject.stimuli.inputs
        if inputs is None and image_shape(tuple(response.shape)) is None:
            return None
        pixel_rms = self.frame.input_length / response.shape.numel() ** 0.5
        return selectivity(
            response,
            subject.units,
            preferences.preferred,
            inputs,
            amplitude=pixel_rms / 2,  # which is 1 for the paper's patches, as in the paper
            centre=preferences.blank,
            battery=self.battery,
            seed=self.seed,
        )

    def _settings(self, loaded: LoadedModel, subject: Subject) -> dict[str, Any]:
        """Record which model the result describes, and how its planes were laid."""
        if self.planes.around is not None:
            centre = f"input {self.planes.around}"
        elif self.frame.blank is not None:
            centre = "a blank input of the data's mean colour"
        else:
            centre = "the origin"
        return {
            "preferred": "optimised" if subject.input_weights is None else "weights",
            "centre": centre,
            "position": self.position,
            "seed": self.seed,
            **loaded.provenance(),
        }


def _strongest_inputs(subject: Subject, selective: Selectivity | None) -> Tensor | None:
    """Return the real inputs that most excite each of the neurons that the report pictures."""
    if subject.stimuli.inputs is None or selective is None or selective.strongest is None:
        return None
    return subject.stimuli.inputs[selective.strongest[:PICTURED]]


def _notes(subject: Subject, preferences: Preferences) -> list[str]:
    """Say how the data was read and shown, and what could not be measured."""
    notes = [*subject.stimuli.notes, *subject.notes]
    if subject.stimuli.inputs is None:
        notes.append(
            "There is no data, so natural selectivity is left out and the scale is "
            f"{preferences.scale:.3g}. Give --data."
        )
    if silent := int((~preferences.responsive).sum()):
        notes.append(
            f"{silent} of the {len(subject.units)} neurons have no preferred stimulus, and so no planes."
        )
    return notes
