"""The attack that needs only a model's decisions."""

from advgeom.attacks.decision.method import DecisionBased, decision_based_for

__all__ = ["DecisionBased", "decision_based_for"]
