"""The two further files of a table's audit: its examples in the table's own terms, and its features."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advgeom.core.errors import AdvgeomError
from advgeom.core.storage import PathLike
from advgeom.data import Schema
from advgeom.runtime.folder import csv_text

if TYPE_CHECKING:
    from advgeom.workflows.audit.result import Audit

EXAMPLES = "examples.csv"
FEATURES = "features.csv"
# An example's own columns stand beside the table's, which may have any name, so they have a prefix.
OWN = "advgeom_"
HEADERS = {EXAMPLES: f"{OWN}attack,{OWN}index,", FEATURES: "feature,rank,changed,share,"}


def require_free_names(out: PathLike) -> None:
    """Refuse a folder in which a file of the user's own has one of these names."""
    for name in HEADERS:
        if Path(out, name).exists() and not _is_from_an_audit(Path(out, name)):
            raise AdvgeomError(f"{out} holds a {name} that no audit wrote. Choose another --out, or move it.")


def remove_earlier_files(out: PathLike) -> None:
    """Remove the files of an earlier audit of a table, which must not stand beside another's results."""
    for name in HEADERS:
        if _is_from_an_audit(Path(out, name)):
            Path(out, name).unlink()


def files(audit: "Audit") -> dict[str, str]:
    """Return the text of both files by name, or nothing if the data is no table."""
    if audit.schema is None:
        return {}
    records = {EXAMPLES: _examples(audit, audit.schema), FEATURES: _features(audit, audit.schema)}
    return {name: text for name, rows in records.items() if (text := csv_text(list(rows)))}


def _is_from_an_audit(file: Path) -> bool:
    if not file.is_file():
        return False
    header = HEADERS[file.name].encode()
    with file.open("rb") as content:
        return content.read(len(header)) == header


def _examples(audit: "Audit", schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield each successful example, with every digit, since rounding undoes a minimal one."""
    audited = audit.attacked.nonzero()[:, 0]
    for name, adv in audit.examples.items():
        table = schema.decode(adv.examples[adv.success]).astype(object)
        cells = table.where(table.notna(), None).to_numpy().tolist()
        found = (values[adv.success].tolist() for values in (audited, adv.predicted, adv.distance))
        for place, predicted, distance, row in zip(*found, cells, strict=True):
            own = {
                "attack": name,
                "index": int(audit.indices[place]),
                "name": audit.names[place],
                "label": audit.classes[audit.labels[place]],
                "predicted": audit.classes[predicted],
                "distance": distance,
                "units": audit.rules.units,
            }
            yield {OWN + key: value for key, value in own.items()} | dict(zip(schema.names, row, strict=True))


def _features(audit: "Audit", schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield each feature with its rules, the most exploited first, and its share in each attack."""
    used = {use.feature: use for use in audit.exploited}
    by_attack = {
        name: {use.feature: use.share for use in schema.exploited(adv.inputs, adv.examples)}
        for name, adv in audit.attacks.items()
    }
    for rank, feature in enumerate(dict.fromkeys([*used, *schema.features]), 1):
        column = schema.entries[schema.features[feature][0]]
        use = used.get(feature)
        is_number = not (column.group or column.values)
        yield {
            "feature": feature,
            "rank": rank if use else None,
            "changed": use.changed if use else 0.0,
            "share": use.share if use else 0.0,
            **{f"{name}_share": shares.get(feature, 0.0) for name, shares in by_attack.items()},
            "kind": column.kind,
            "change": column.change,
            "unit": column.scale,
            "observed_low": column.low if is_number else None,
            "observed_high": column.high if is_number else None,
        }
