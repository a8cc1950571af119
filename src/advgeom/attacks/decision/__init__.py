"""The attack that needs only a model's decisions."""

from advgeom.attacks.decision.method import DecisionBased

__all__ = ["DecisionBased"]
