"""Drawing a dictionary, or any other set of filters, as one mosaic."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.validation import as_inputs, require_count
from advgeom.response.gratings import image_shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SIDE = 7  # inches of a new figure


def plot_dictionary(
    atoms: Any, shape: Sequence[int] | None = None, *, columns: int | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Draw atoms or filters in rows, each at full contrast with zero as middle gray.

    Parameters
    ----------
    atoms
        One atom per row, such as `lca.weight[:100]` or a study's `preferred`. Of a module, such as an LCA or
        a network from `train`, the first weights are drawn.
    shape
        The shape of one atom, if the rows are flat and do not fold into gray squares.
    columns
        Atoms per row. By default the mosaic is about square.
    ax
        Matplotlib axes to draw into.

    Returns
    -------
    Figure
        The figure that holds the mosaic. Three channels are drawn in colour, and others side by side.

    Raises
    ------
    AdvgeomError
        If there are no atoms, or they are not images.

    Examples
    --------
    >>> import advgeom as ag
    >>> plot_dictionary(ag.LCA(64, 9)).axes[0].images[0].get_array().shape
    (28, 28, 3)
    """
    from advgeom.report import canvas  # imports matplotlib

    if columns is not None:
        require_count("columns", columns)
    if isinstance(atoms, nn.Module):
        atoms = next((weight.detach() for weight in atoms.parameters() if weight.ndim > 1), [])
    rows = as_inputs(atoms, "atoms").detach().cpu().float()
    given = tuple(rows.shape[1:] if shape is None else shape)
    folded = given if len(given) == 3 else image_shape(given)
    if not len(rows) or folded is None or math.prod(folded) != rows.shape[1:].numel():
        raise AdvgeomError(
            f"Atoms of shape {tuple(rows.shape)} cannot be drawn as images of shape {given}. "
            "Pass at least one atom, and its shape=(channels, height, width)."
        )
    drawing = (f"{len(rows):,} atoms", mosaic, rows.reshape(-1, *folded), columns)
    return canvas.sheet([drawing], size=(SIDE, SIDE), ax=ax)


def mosaic(axes: "Axes", images: Tensor, columns: int | None = None) -> None:
    """Draw (n, channels, height, width) images as tiles, with white lines between them."""
    scaled = (images / images.abs().amax((1, 2, 3), keepdim=True)).nan_to_num(0) / 2 + 0.5
    if images.shape[1] != 3:
        scaled = scaled.transpose(1, 2).flatten(2)[:, None].expand(-1, 3, -1, -1)
    count, _, height, width = scaled.shape
    columns = min(count, columns or math.ceil(math.sqrt(count * height / width)))
    tiles = nn.functional.pad(scaled, (0, 1, 0, 1, 0, 0, 0, -count % columns), value=1)
    picture = tiles.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    framed = nn.functional.pad(picture, (1, 0, 1, 0), value=1)
    axes.imshow(framed.permute(1, 2, 0).numpy(), interpolation="nearest")
    axes.set_axis_off()
