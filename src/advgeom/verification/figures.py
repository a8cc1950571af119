"""The band between the accuracy that is proven and the accuracy under attack."""

from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advgeom.attacks.figures import CURVE_POINTS, accuracy
from advgeom.report import canvas, words
from advgeom.threat.norms import NAMES
from advgeom.verification.result import Certificate


def plot(certificate: Certificate, **where: Any) -> Figure:
    """Draw the share of inputs that resist each budget, from above and from below."""
    norm = NAMES[certificate.norm]

    def draw(axes: Axes) -> None:
        label = words.meaning(norm, certificate.examples.ndim == 4)
        accuracy(axes, {norm: certificate.distance}, canvas.COLOURS, label)
        band(axes, certificate)

    return canvas.sheet([(f"{words.NORMS[norm]}: proven and attacked", draw)], **where)


def band(axes: Axes, certificate: Certificate) -> None:
    """Add the proven accuracy to an accuracy curve, and shade the range in which the true one lies."""
    colour = canvas.COLOURS[NAMES[certificate.norm]]
    budgets = torch.linspace(0, axes.get_xlim()[1], CURVE_POINTS)
    proven = certificate.accuracy(budgets).numpy()
    attacked = (certificate.distance.cpu() > budgets[:, None]).double().mean(1).numpy()
    axes.fill_between(budgets.numpy(), proven, attacked, color=colour, alpha=0.3, linewidth=0)
    inputs = len(certificate.radius)
    canvas.share_curve(axes, budgets.numpy(), proven, inputs, colour, ls="--", linewidth=1, label="proven")
