"""The JSON that the explorer's scripts read, and the sentences on what it leaves out."""

from typing import NamedTuple, TypedDict

from advgeom.report import words
from advgeom.threat.norms import NAMES
from advgeom.workflows.audit.explorer.details import Detail, Details, details
from advgeom.workflows.audit.explorer.listing import InputRow, input_row, listing
from advgeom.workflows.audit.explorer.maps import Maps, maps
from advgeom.workflows.audit.explorer.slider import ClassRow, Slider, class_rows, sliders
from advgeom.workflows.audit.findings import attack_colours, attack_traces
from advgeom.workflows.audit.inputs import AuditedInput
from advgeom.workflows.audit.result import Audit

LONGEST_CLASS = 60  # letters of a class's name
LONGEST_LAYER = 32


class AttackKey(TypedDict):
    """How an attack is shown. `norm` is its own, or None for a rotation and shift."""

    title: str
    colour: str
    norm: str | None


class Data(TypedDict):
    """The JSON, under the names that the scripts use. A named tuple becomes an array."""

    audited: int
    classes: list[str]
    layers: list[str]
    norms: dict[str, str]
    provenNorm: str | None
    attacks: dict[str, AttackKey]
    sliders: dict[str, Slider]
    classRows: list[ClassRow]
    inputs: list[InputRow]
    maps: Maps | None
    details: dict[int, Detail]
    neighbours: dict[int, tuple[str, int]]
    contents: dict[int, list[str] | list[int]]
    strips: list[str]


class Explorer(NamedTuple):
    """The explorer's `data`, its `notes` for the reader, and the `inputs` that it lists."""

    data: Data
    notes: list[str]
    inputs: dict[int, AuditedInput]

    @staticmethod
    def outline(audit: Audit) -> "Explorer":
        """Make the explorer without any input's details, so that the room for those can be measured."""
        by_norm = sliders(audit)
        first_norm = next(iter(by_norm))
        listed = listing(audit, first_norm)
        traces = list(attack_traces(audit).values())
        proven_norm = None if audit.certificate is None else words.NORMS[NAMES[audit.certificate.norm]]
        data = Data(
            audited=len(audit),
            classes=[words.short(name, LONGEST_CLASS) for name in audit.audited.classes],
            layers=[words.short(name, LONGEST_LAYER) for name in traces[0].layer_titles] if traces else [],
            norms=words.NORMS,
            provenNorm=proven_norm,
            attacks=_attack_keys(audit),
            sliders=by_norm,
            classRows=class_rows(audit, by_norm[first_norm]),
            inputs=[input_row(position, one) for position, one in listed.inputs.items()],
            maps=maps(audit, listed.inputs),
            details={},
            neighbours={},
            contents={},
            strips=[],
        )
        return Explorer(data, [listed.note] if listed.note else [], listed.inputs)

    def detailed(self, audit: Audit, room: int) -> "Explorer":
        """Add as many details as fit in `room` bytes."""
        found = details(self.inputs, audit.audited.extent, audit.audited.features, room)
        data = self.data.copy()
        data["details"], data["neighbours"], data["contents"], data["strips"] = found
        return Explorer(data, [*self.notes, *_omissions(audit, found, len(self.inputs))], self.inputs)


def _attack_keys(audit: Audit) -> dict[str, AttackKey]:
    norms: dict[str, str | None] = {
        name: NAMES[adv.norm] for name, adv in (audit.examples | audit.evidence).items()
    }
    if audit.spatial is not None:
        norms["spatial"] = None
    colours = attack_colours(audit)
    return {
        name: AttackKey(title=words.title(name), colour=colours[name], norm=norms[name]) for name in norms
    }


def _omissions(audit: Audit, found: Details, listed: int) -> list[str]:
    notes = []
    if len(found.inputs) < listed:
        notes.append(
            f"Only the {len(found.inputs):,} weakest have room here for their contents and paths. "
            "In Python, result[i] has those of every input."
        )
    if audit.neighbours is None or not found.neighbours:
        return notes
    if not len(audit.neighbours.shown):
        notes.append(
            "Training inputs are given by name and class only, since reports get passed on. "
            "An audit with --show-training includes their contents."
        )
    elif len(found.contents) < len(found.neighbours):
        notes.append(
            f"Of the {len(found.neighbours):,} training inputs that are named, {len(found.contents):,} "
            "have room for their contents. The neighbours of the weakest inputs come first."
        )
    return notes
