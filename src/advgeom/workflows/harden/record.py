"""What a run of `harden` tells the user about its training."""

from dataclasses import asdict
from typing import Any

from advgeom.threat.norms import NAMES
from advgeom.training.hardening import Outcome


def record(outcome: Outcome) -> dict[str, Any]:
    """Return the settings, the reviews and the notes, as JSON values."""
    return {
        "settings": asdict(outcome.options) | {"norm": NAMES[outcome.options.norm]},
        "before": {"accuracy": outcome.before.accuracy, "robust_accuracy": outcome.before.robust_accuracy},
        "reviews": [asdict(review) for review in outcome.reviews],
        "chosen": asdict(outcome.chosen),
        "notes": notes(outcome),
    }


def notes(outcome: Outcome) -> list[str]:
    """Return a sentence for each thing that went wrong, with what to do about it."""
    chosen, sentences = outcome.chosen, []
    if overfitted := [review for review in outcome.reviews if review.overfitted]:
        first, steps = overfitted[0], outcome.reviews[-1].steps
        answer = (
            f"Training went on from the best weights, with {steps} steps. " if steps > first.steps else ""
        )
        advice = "It lasted to the end, so run again with more steps." if chosen.overfitted else ""
        sentences.append(
            f"Catastrophic overfitting was found at {first.done:.0%} of the run: "
            f"{first.apparent_accuracy:.0%} of the held-out inputs survived the training's attack, but "
            f"{first.robust_accuracy:.0%} a stronger one. {answer}{advice}".strip()
        )
    if chosen.one_class:
        sentences.append(
            "The hardened model gives every held-out input the same class. Either the run was too short, or "
            "the budget is so large that the classes overlap. Raise epochs, or lower the budget."
        )
    elif chosen.robust_accuracy <= outcome.before.robust_accuracy < 1:
        sentences.append(
            f"Robust accuracy on the held-out inputs did not rise: it was "
            f"{outcome.before.robust_accuracy:.1%} and is {chosen.robust_accuracy:.1%}. Train for more "
            "epochs, or with another budget or step_size."
        )
    return sentences
