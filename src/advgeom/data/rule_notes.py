"""The rules under which a table is attacked, in sentences. Each guess is named with the way to undo it."""

from collections.abc import Iterator

from advgeom.data.labels import listing
from advgeom.data.roles import quoted
from advgeom.data.rules import ColumnRules, find_columns
from advgeom.data.schema import Schema

SHOWN = 12  # The most columns that one sentence names.


def rule_notes(
    guessed: Schema, ruled: Schema, rules: ColumnRules, units: str, *, observed_range: bool
) -> Iterator[str]:
    """State the rules. `guessed` is the table's own schema, and `ruled` has the user's rules applied."""
    yield _units_note(ruled, rules, units)
    if observed_range:
        yield "Each column stays within its observed range, widened where needed to hold the input."
    elif rules.defaults:
        yield "Columns are not held to their observed ranges, except categories and those of 0 and 1."
    if rules.bounds:
        ranges = (f"{name!r} {_range_text(*pair)}" for name, pair in rules.bounds.items())
        yield f"Bounds are given for some columns: {listing(ranges, SHOWN)}."
    yield from _kind_notes(guessed, ruled, rules)
    fixed = set(find_columns(guessed, rules.fixed))
    free = [column for column in ruled.entries if column.change != "fixed"]
    sentences = {
        "Fixed, as asked: {}.": list(dict.fromkeys(_fixed_name(ruled, place) for place in sorted(fixed))),
        "Fixed because they are constant in the data: {}. Bounds for such a column let it change.": [
            column.name
            for place, column in enumerate(ruled.entries)
            if column.kind == "constant" and place not in fixed
        ],
        "May only rise: {}.": [column.name for column in free if column.change == "increasing"],
        "May only fall: {}.": [column.name for column in free if column.change == "decreasing"],
        "A missing value stays missing, and no other value goes missing. There are some in {}.": [
            column.name for column in free if column.missing
        ],
    }
    yield from _filled_in(sentences)


def _fixed_name(schema: Schema, place: int) -> str:
    """Name a fixed column, or its one-hot group if all of that is fixed."""
    group = schema.entries[place].group
    is_whole_group = group and all(schema.entries[one].change == "fixed" for one in schema.features[group])
    return group if is_whole_group else schema.names[place]


def _units_note(schema: Schema, rules: ColumnRules, units: str) -> str:
    note = {
        "std": f"Distances are in standard deviations of each column, from {schema.observed:,} training rows",
        "raw": "Distances are in the columns' own units",
        "given": "Distances are in the given scale of each column",
    }[units]
    own = listing((f"{unit:g} of {name!r}" for name, unit in rules.scale.items()), SHOWN)
    return f"{note}, except that a distance of 1 is {own}." if own else f"{note}."


def _range_text(low: float | None, high: float | None) -> str:
    sides = [f"{word} {value:g}" for word, value in (("from", low), ("up to", high)) if value is not None]
    return " ".join(sides)


def _kind_notes(guessed: Schema, ruled: Schema, rules: ColumnRules) -> Iterator[str]:
    declared = set(find_columns(guessed, rules.integer))
    declared.update(
        find_columns(guessed, (name for group in (*rules.one_hot, *rules.at_most_one) for name in group))
    )
    free = {place: column for place, column in enumerate(ruled.entries) if column.change != "fixed"}
    whole = [place for place, column in free.items() if column.kind == "whole number"]
    categories = [column for column in free.values() if column.kind == "category"]
    sentences = {
        "Kept as whole numbers, as asked: {}.": [ruled.names[place] for place in whole if place in declared],
        "Kept as whole numbers, because all their values are: {}. The rule `continuous` allows fractions, "
        "and `categorical` makes them codes without an order.": [
            ruled.names[place] for place in whole if place not in declared and not ruled.entries[place].values
        ],
        "May take any category that occurs in the data or that the model's encoder knows, which counts as a "
        "change of one unit: {}.": [column.name for column in categories if column.values],
        "May take any whole number within their bounds, which counts as a change of one unit: {}.": [
            column.name for column in categories if not column.values
        ],
        "Move through their categories in order, each step counting as one unit: {}.": [
            ruled.names[place] for place in whole if ruled.entries[place].values
        ],
    }
    yield from _filled_in(sentences)
    for may_be_empty, count in ((False, "exactly one"), (True, "at most one")):
        for asked in (True, False):
            groups = [
                f"{name!r} ({len(places)} columns)"
                for name, places in ruled.features.items()
                if (first := ruled.entries[places[0]]).group
                and (first.may_be_empty, places[0] in declared) == (may_be_empty, asked)
            ]
            if groups:
                why = "as asked" if asked else "because every row has that"
                undo = "" if asked else " The rule `integer` lets their columns change apart."
                yield f"One-hot groups that keep {count} 1, {why}: {listing(groups, SHOWN)}.{undo}"


def _filled_in(sentences: dict[str, list[str]]) -> Iterator[str]:
    return (sentence.format(quoted(names, SHOWN)) for sentence, names in sentences.items() if names)
