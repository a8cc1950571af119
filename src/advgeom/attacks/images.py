"""Inputs as images, for the changes that move or mix pixels."""

from dataclasses import dataclass

from torch import Tensor

from advgeom.core.errors import AdvgeomError
from advgeom.threat.norms import MOST_CHANNELS, find_channel_axis


@dataclass(frozen=True)
class ImageLayout:
    """Converts between the user's inputs and batches of shape (n, channels, height, width).

    Attributes
    ----------
    channel_axis
        The axis of one input that holds its channels, or None for gray images that have no such axis.
    """

    channel_axis: int | None

    @staticmethod
    def of(shape: tuple[int, ...], channel_axis: int | None, subject: str) -> "ImageLayout":
        """Find the layout of inputs of one shape, or say that `subject` needs images if they are none."""
        if len(shape) == 3:
            return ImageLayout(find_channel_axis(shape) if channel_axis is None else channel_axis)
        if len(shape) == 2 and min(shape) > MOST_CHANNELS:
            return ImageLayout(None)
        raise AdvgeomError(
            f"{subject} needs images, but one input has shape {shape}. Pass inputs of shape (n, channels, "
            "height, width), (n, height, width, channels) or (n, height, width). If the model takes flat "
            "rows of pixels, flatten them inside it."
        )

    def to_images(self, x: Tensor) -> Tensor:
        """View the user's inputs with the channels first."""
        return x[:, None] if self.channel_axis is None else x.movedim(self.channel_axis + 1, 1)

    def to_inputs(self, images: Tensor) -> Tensor:
        """View such images in the layout of the user's inputs."""
        return images[:, 0] if self.channel_axis is None else images.movedim(1, self.channel_axis + 1)
