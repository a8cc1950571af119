"""`Standard`, the evaluation at fixed budgets, and its parts."""

from advgeom.attacks.standard.method import Standard

__all__ = ["Standard"]
