"""Attacks on classifiers, and the checks on what they report."""

from advgeom.attacks.adversarial_training import worst_case
from advgeom.attacks.apgd import APGD
from advgeom.attacks.corruption import Corruptions, corruptions
from advgeom.attacks.decision import DecisionBased
from advgeom.attacks.diagnostics.calibration import Calibration, calibrate
from advgeom.attacks.diagnostics.check import Check, check
from advgeom.attacks.entry import attack
from advgeom.attacks.goal import Goal
from advgeom.attacks.greedy import GreedyPixel
from advgeom.attacks.method import Method, State, iterate
from advgeom.attacks.minimal import Minimal
from advgeom.attacks.penalty import CarliniWagner, ElasticNet
from advgeom.attacks.pgd import PGD, SignDescent, Sweep
from advgeom.attacks.result import Adversarial, Status
from advgeom.attacks.rubbish import rubbish
from advgeom.attacks.spatial import Spatial, Transformed
from advgeom.attacks.square import Square
from advgeom.attacks.standard import Standard
from advgeom.attacks.strengthen import strengthen, transfer
from advgeom.attacks.task import Evaluation, Task

__all__ = [
    "APGD",
    "PGD",
    "Adversarial",
    "Calibration",
    "CarliniWagner",
    "Check",
    "Corruptions",
    "DecisionBased",
    "ElasticNet",
    "Evaluation",
    "Goal",
    "GreedyPixel",
    "Method",
    "Minimal",
    "SignDescent",
    "Spatial",
    "Square",
    "Standard",
    "State",
    "Status",
    "Sweep",
    "Task",
    "Transformed",
    "attack",
    "calibrate",
    "check",
    "corruptions",
    "iterate",
    "rubbish",
    "strengthen",
    "transfer",
    "worst_case",
]
