"""What `advgeom audit` and `advgeom demo` print."""

from typing import TYPE_CHECKING, Any

from advgeom.cli import terminal

if TYPE_CHECKING:
    from advgeom.workflows import Audit

LISTED_FEATURES = 8
LISTED_CHANGES = 3  # of each of the weakest inputs


def show(result: "Audit") -> None:
    """Print the accuracy, the rules, the verdict, the notes, the measurements, and what to do."""
    from advgeom.report.words import percent, size, title
    from advgeom.workflows.audit.findings import (
        accuracy_sentence,
        quoted,
        single_pass_sentence,
        smaller_budgets_sentence,
    )
    from advgeom.workflows.evaluation.verdict import Verdict

    terminal.say(f"{result.model} on {result.data}. {accuracy_sentence(result)}")
    for sentence in result.rules.sentences:
        terminal.say(sentence)
    summary = result.summary()
    budget = summary["budget"]
    if budget:
        within = quoted(result, budget["norm"], budget["size"])
        terminal.say(
            f"Robust accuracy within {title(budget['norm'])} {within}: "
            f"{percent(budget['robust_accuracy'])} of {len(result):,} audited inputs. "
            f"{smaller_budgets_sentence(result)} {single_pass_sentence(result)}"
        )
    if proofs := summary["certified"]:
        certified = f" Certified accuracy: {percent(budget['certified_accuracy'])}." if budget else ""
        terminal.say(
            f"Median proven {title(proofs['norm'])} radius: {size(proofs['median_radius'])}.{certified}"
        )
    verdict = Verdict.of(result.check)
    line = " ".join([f"Check: {verdict.label}.", verdict.meaning, *verdict.reasons])
    terminal.say(line, None if verdict.trusted else "bold red")
    for note in result.notes:
        terminal.say(note, "yellow")
    _show_attacks(result, summary)
    _show_other_changes(result)
    _show_features(result)
    _show_weakest(summary["weakest"])
    for advice in result.recommendations[:1]:
        terminal.say(f"Next: {advice.action}")
        terminal.say(advice.command)


def _show_attacks(result: "Audit", summary: dict[str, Any]) -> None:
    from advgeom.report.words import percent, size, title

    entries = summary["attacks"] | summary["evidence"]
    if summary["confident"]:
        entries["confident"] = summary["confident"]
    rows = []
    for name, entry in entries.items():
        method = f" ({entry['method']})" if f"minimal_{name}" in entries else ""
        row = [title(name) + method, percent(entry["success_rate"]), size(entry["median_distance"])]
        if entry["trace"]:
            titles = dict(zip(result.traces[name].layers, result.traces[name].layer_titles, strict=True))
            row += [percent(entry["trace"]["crossed"]), titles.get(entry["trace"]["typical_layer"], "-")]
        rows.append(row)
    header = "attack", "success", "median distance", "leave their class", "typically at layer"
    terminal.table(header if result.traces else header[:3], rows, right=(1, 2, 3))


def _show_other_changes(result: "Audit") -> None:
    from advgeom.report.words import percent

    if result.spatial is not None:
        entry = result.spatial.summary()
        terminal.say(
            f"Accuracy under the worst rotation by up to {entry['degrees']:g} degrees and shift by up to "
            f"{entry['pixels']:g} pixels: {percent(entry['accuracy'])}."
        )
    if result.corruptions is not None:
        rows = [
            (kind, *(percent(share.value) for share in result.corruptions.accuracy(kind)))
            for kind in result.corruptions.correct
        ]
        severities = range(1, len(rows[0]) - 1)
        terminal.table(("accuracy under", "clean", *map(str, severities)), rows, right=range(1, len(rows[0])))


def _show_features(result: "Audit") -> None:
    from advgeom.report.words import percent

    if result.exploited:
        uses = result.exploited[:LISTED_FEATURES]
        rows = [(use.feature, percent(use.changed), percent(use.share)) for use in uses]
        terminal.table(("exploited feature", "changed in", "share of the change"), rows, right=(1, 2))


def _show_weakest(entries: list[dict[str, Any]]) -> None:
    from advgeom.report.words import size, title

    if not entries:
        return
    header = ["weakest input", f"{title(entries[0]['attack'])} distance"]
    rows = [[entry["name"], size(entry["distance"])] for entry in entries]
    if entries[0]["changes"] is not None:
        header.append("largest changes")
        for row, entry in zip(rows, entries, strict=True):
            changes = entry["changes"][:LISTED_CHANGES]
            row.append("; ".join("{feature}: {before} -> {after}".format(**change) for change in changes))
    terminal.table(header, rows, right=(1,))
