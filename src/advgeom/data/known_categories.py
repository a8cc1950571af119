"""The categories that an estimator's fitted encoders know, which the rows at hand may lack.

Rows that are chosen for an attack, such as the refused applications, often lack exactly the category that
would change the answer. An attacker can claim it all the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from advgeom.data.columns import Column

Known = Mapping[str, set[Any]]
WRAPPED = ("best_estimator_", "estimator_")  # Where a search or a tuned threshold keeps its fitted model.
DEFAULT_FILLER = "missing_value"  # What scikit-learn's imputer writes for missing text.


def known_categories(estimators: Sequence[Any]) -> Known:
    """Give, by column name, the values that the encoders of all these estimators know."""
    first, *others = (dict(_encoded_columns(one, (), {DEFAULT_FILLER})) for one in estimators)
    return {name: own.intersection(*(one.get(name, ()) for one in others)) for name, own in first.items()}


def with_known(column: Column, known: Known) -> Column:
    """Give a column of codes the further values that are known for it, if its own are among those."""
    values = known.get(column.name, set())
    if not column.values or not values > set(column.values):
        return column
    in_order = sorted(values, key=lambda value: (isinstance(value, str), value))
    if not column.declared:
        return column._replace(values=tuple(in_order))
    # A new category has no place in an order.
    declared = tuple(dict.fromkeys([*column.declared, *(() if column.ordered else in_order)]))
    return column._replace(values=tuple(one for one in declared if one in values), declared=declared)


def _encoded_columns(part: Any, names: Sequence[str], fillers: set[Any]) -> Iterator[tuple[str, set[Any]]]:
    """Walk a fitted estimator. A step after an imputer gets an array, and so takes its pipeline's names."""
    names = getattr(part, "feature_names_in_", names)
    categories = getattr(part, "categories_", None)
    if isinstance(categories, list) and len(categories) == len(names):
        for name, values in zip(names, categories, strict=True):
            plain = (one for one in np.asarray(values).tolist() if isinstance(one, str | int | float))
            yield str(name), {one for one in plain if one == one} - fillers
    lists = getattr(part, "steps", None), getattr(part, "transformers_", None)
    steps = [entry[1] for entries in lists if isinstance(entries, list) for entry in entries]
    fillers = fillers | {getattr(step, "fill_value", None) for step in steps}
    for inner in (*steps, *(getattr(part, name) for name in WRAPPED if hasattr(part, name))):
        yield from _encoded_columns(inner, names, fillers)
