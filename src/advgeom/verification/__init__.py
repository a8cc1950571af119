"""Proofs that no adversarial example lies within a radius."""

from advgeom.verification.errors import UnsoundProofError, UnsupportedModelError
from advgeom.verification.result import Certificate
from advgeom.verification.run import certify

__all__ = ["Certificate", "UnsoundProofError", "UnsupportedModelError", "certify"]
