"""Showing gray stimuli to a network that takes colour images."""

from collections.abc import Sequence

from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.data.natural import PIXEL_NORM
from advgeom.models.borrowing import Model
from advgeom.models.classifier import unwrapped
from advgeom.models.preprocessing import GrayToColour, root

MIDDLE_GRAY = 0.5
CONTRAST = 0.2  # the RMS that whitened patches get, about that of photographs with values in [0, 1]


class InColour(nn.Module):
    """Turns gray stimuli into three equal channels, in the middle of a blank image of `size` if one is given.

    Stimuli that are `whitened` have zero mean and a scale of their own, so they are brought to that of
    photographs. This happens between the stimuli and the model, and so planes keep the stimuli's units.
    """

    def __init__(self, given: Sequence[int], size: Sequence[int] | None, whitened: bool) -> None:
        super().__init__()
        self.given = tuple(given)
        self.size = tuple(size or given)
        self.gain, self.offset = (CONTRAST / PIXEL_NORM, MIDDLE_GRAY) if whitened else (1.0, 0.0)
        if any(own > room for own, room in zip(self.given, self.size, strict=True)):
            raise AdvgeomError(
                f"Gray stimuli of size {self.given} do not fit into the colour images of size {self.size} "
                "that a model takes. Give smaller ones."
            )

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (room - own for own, room in zip(self.given, self.size, strict=True))
        framed = nn.functional.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        return (self.offset + self.gain * framed).repeat(1, 3, 1, 1)

    @property
    def note(self) -> str:
        """Say what the model is given."""
        values = f", as {self.offset} + {self.gain:.3g} times their values" if self.offset else ""
        place = f", in the middle of a blank image of size {self.size}" if self.size != self.given else ""
        return (
            f"The model takes colour images, so the gray stimuli go into all three channels{values}{place}."
        )


def takes_colour(model: Model, shape: Sequence[int] | None) -> bool:
    """Tell from its input's shape, or else from its first convolution, whether a model takes colour."""
    if shape is not None:
        return len(shape) == 3 and shape[0] == 3
    network = unwrapped(model)
    first = next((part for part in root(network).modules() if isinstance(part, nn.Conv2d)), None)
    return first is not None and first.in_channels == 3 and not isinstance(network, GrayToColour)
