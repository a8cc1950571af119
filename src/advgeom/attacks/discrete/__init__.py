"""The search over a table's discrete columns, which follows every gradient attack."""

from advgeom.attacks.discrete.search import search_discrete_columns

__all__ = ["search_discrete_columns"]
