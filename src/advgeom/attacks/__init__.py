"""Attacks on classifiers, and the checks on what they report."""

from advgeom.attacks.apgd import APGD
from advgeom.attacks.diagnostics.calibration import Calibration, calibrate
from advgeom.attacks.diagnostics.check import Check, check
from advgeom.attacks.greedy import GreedyPixel
from advgeom.attacks.method import Method, State
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.penalty import CarliniWagner, ElasticNet
from advgeom.attacks.pgd import PGD, SignDescent, Sweep
from advgeom.attacks.rubbish import rubbish
from advgeom.attacks.run import attack, worst_case
from advgeom.attacks.square import Square
from advgeom.attacks.standard import Standard
from advgeom.attacks.strengthen import strengthen, transfer

__all__ = [
    "APGD",
    "PGD",
    "Calibration",
    "CarliniWagner",
    "Check",
    "ElasticNet",
    "GreedyPixel",
    "Method",
    "Minimal",
    "SignDescent",
    "Square",
    "Standard",
    "State",
    "Sweep",
    "attack",
    "calibrate",
    "check",
    "rubbish",
    "strengthen",
    "transfer",
    "worst_case",
]
