"""The baseline for `advgeom.curvature`: the paper's procedure as it stands, on every point of the grid."""

import contourpy
import numpy as np
import torch

TICKS = np.linspace(-2, 2, 30)


def dense_lca(weight, threshold, steps, step_size):
    """The plain PyTorch loop."""
    inhibition = weight @ weight.T - torch.eye(len(weight), dtype=weight.dtype)

    def respond(stimuli):
        drive = stimuli.flatten(1) @ weight.T
        u = torch.zeros_like(drive)
        for _ in range(steps):
            u += step_size * (drive - torch.relu(u - threshold) @ inhibition - u)
        return torch.relu(u - threshold)

    return respond


@torch.no_grad()
def grid_curvature(response, units, preferred, other, scale=1.0, centre=0.0, batch_size=900):
    """(planes, 2): iso and attenuation. Iso is NaN unless the contour is one open line across the axis."""
    y, x = (torch.tensor(part).reshape(-1, 1) for part in np.meshgrid(TICKS, TICKS, indexing="ij"))
    fits = np.full((len(units), 2), np.nan)
    for plane, (unit, first, second) in enumerate(zip(units, preferred, other, strict=True)):
        along, across = first.flatten().double(), second.flatten().double()
        along = along / along.norm()
        across = across - (across @ along) * along
        stimuli = (scale * (x * along + y * across / across.norm())).reshape(-1, *first.shape) + centre
        values = torch.cat([response(part)[:, unit] for part in stimuli.to(first).split(batch_size)])
        values = values.double().reshape(30, 30).numpy()
        if np.ptp(values) == 0:
            continue
        values = (values - values.min()) / np.ptp(values)
        fits[plane, 1] = -np.polyfit(TICKS, values[:, -1], 2)[0]
        values[:15] = values[:14:-1]
        lines = contourpy.contour_generator(TICKS, TICKS, values).lines(0.5)
        if len(lines) == 1 and np.diff(lines[0][:, 1] > 0).sum() == 1 and np.ptp(lines[0][:, 1]) >= 8 / 29:
            fits[plane, 0] = np.polyfit(lines[0][:, 1], lines[0][:, 0], 2)[0]
    return fits


def agreement(result, fits):
    """The share of planes whose two coefficients are both within 5% or 0.005, or NaN in both."""
    ours = torch.stack([result.iso, result.attenuation], 1).numpy()
    close = abs(ours - fits) <= np.maximum(0.05 * abs(fits), 0.005)
    return (close | (np.isnan(ours) & np.isnan(fits))).all(1).mean()
