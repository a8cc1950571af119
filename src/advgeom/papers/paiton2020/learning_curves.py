"""How the gray CIFAR-10 controls gain accuracy, and lose robustness, as they train for longer.

Each length is a training run of its own, because the step size falls to zero over a run.
"""

from typing import Any

from advgeom.papers.inputs import is_correct
from advgeom.papers.paiton2020.lab import LCA, Lab

DATA = "gray-cifar10"
# The narrower of the paper's two widths, which halves the cost.
WIDTH = 1568
# The training images on which accuracy is measured: as many as there are test images.
TRAINING_IMAGES = 10_000


def measure(lab: Lab) -> dict[tuple[str, int, int], Any]:
    """Run the paper's attack at each depth on the LCA network, and on its control by its epochs."""
    return {(DATA, depth, WIDTH): _curve(lab, depth) for depth in lab.size.lengths}


def _curve(lab: Lab, depth: int) -> dict[str | int, Any]:
    lengths = lab.size.lengths[depth]
    controls = {epochs: lab.network(DATA, f"mlp{depth}", WIDTH, epochs=epochs) for epochs in lengths}
    with_lca = lab.network(DATA, f"lca{depth}", WIDTH)
    with lab.stage(f"curve-{depth}"):
        found = lab.papers_attack(DATA, {**controls, LCA: with_lca})
        source = lab.sources[DATA]
        x, y = source.x_train[:TRAINING_IMAGES], source.y_train[:TRAINING_IMAGES]
        for epochs, control in controls.items():
            found[epochs]["training_accuracy"] = float(is_correct(control, x, y).double().mean())
    return found
