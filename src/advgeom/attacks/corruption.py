"""Accuracy under noise, blur, low contrast and JPEG compression (Hendrycks and Dietterich 2019)."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advgeom.attacks import row_noise
from advgeom.attacks.images import ImageLayout
from advgeom.attacks.result import share
from advgeom.attacks.run import chunk_rows
from advgeom.core.errors import AdvgeomError
from advgeom.core.results import Result
from advgeom.core.rows import Rows, excerpt
from advgeom.core.validation import Bounds, as_inputs, warn_near_chance
from advgeom.models.borrowing import Model
from advgeom.models.classifier import class_indices, open_classifier
from advgeom.models.outputs import Selector
from advgeom.report.intervals import Interval, share_interval
from advgeom.runtime.runner import Job, Runner
from advgeom.threat.model import ChannelAxis, ThreatModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SEVERITIES = (1, 2, 3, 4, 5)
SMALL_SIDE = 64  # pixels: images up to this size get the strengths of CIFAR-10-C, and not of ImageNet-C


def _noise(images: Tensor, deviation: float, seed: int) -> Tensor:
    """Add Gaussian noise that follows from each image's own values, and so not from its batch."""
    noise = row_noise.draw(row_noise.keys(images, seed), images[0].numel(), images.dtype, normal=True)
    return images + deviation * noise.view(images.shape)


def _blur(images: Tensor, deviation: float, seed: int) -> Tensor:
    from scipy.ndimage import gaussian_filter  # slow to import

    return torch.from_numpy(gaussian_filter(images.numpy(), deviation, mode="nearest", axes=(2, 3)))


def _contrast(images: Tensor, factor: float, seed: int) -> Tensor:
    return images.mean((2, 3), keepdim=True).lerp(images, factor)


def _jpeg(images: Tensor, quality: float, seed: int) -> Tensor:
    """Compress and read back each image: three channels as RGB, and any other number as gray pictures."""
    pictures = images.movedim(1, 3) if images.shape[1] == 3 else images.flatten(0, 1)
    decoded = []
    for picture in (pictures * 255).round().byte().numpy():
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "JPEG", quality=int(quality))
        decoded.append(np.asarray(Image.open(file)))
    values = torch.from_numpy(np.stack(decoded)).to(images.dtype) / 255
    return values.movedim(3, 1) if images.shape[1] == 3 else values.view(images.shape)


class Kind(NamedTuple):
    """A corruption of images in [0, 1], with its strength at each severity for small and for large ones."""

    apply: Callable[[Tensor, float, int], Tensor]
    small: tuple[float, ...]
    large: tuple[float, ...]


KINDS = {
    "noise": Kind(_noise, (0.04, 0.06, 0.08, 0.09, 0.1), (0.08, 0.12, 0.18, 0.26, 0.38)),
    "blur": Kind(_blur, (0.4, 0.6, 0.7, 0.8, 1), (1, 2, 3, 4, 6)),
    "contrast": Kind(_contrast, (0.75, 0.5, 0.4, 0.3, 0.15), (0.4, 0.3, 0.2, 0.1, 0.05)),
    "jpeg": Kind(_jpeg, (80, 65, 58, 50, 40), (25, 18, 15, 10, 7)),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Corruptions(Result):
    """Which inputs a model classifies correctly under each corruption, at severities 1 to 5.

    Attributes
    ----------
    clean
        Whether each unchanged input is classified correctly, of shape (n,).
    correct
        The same under each corruption's name, of shape (5, n).
    strengths
        Under the same names, the five values of the corruption's parameter: the standard deviation of the
        noise as a share of the range, that of the blur in pixels, the share of the contrast that is kept, and
        the JPEG quality.
    """

    clean: Tensor
    correct: dict[str, Tensor]
    strengths: dict[str, list[float]]

    def accuracy(self, kind: str) -> list[Interval]:
        """Return the accuracy under one corruption with its 95% interval, by severity from 0 (clean) to 5."""
        masks = [self.clean, *self.correct[_known([kind], self.correct)[0]]]
        return [share_interval(int(mask.sum()), len(mask)) for mask in masks]

    def plot(self, **options: Any) -> "Figure":
        """Draw accuracy against severity with its intervals."""
        from advgeom.attacks.image_figures import plot_corruptions

        return plot_corruptions(self, **options)

    def columns(self) -> dict[str, Tensor | list[Any]]:
        table = [
            (kind, severity, self.strengths[kind][severity - 1], *self.accuracy(kind)[severity])
            for kind in self.correct
            for severity in SEVERITIES
        ]
        names = "corruption", "severity", "strength", "accuracy", "low", "high"
        return dict(zip(names, map(list, zip(*table, strict=True)), strict=True))

    def summary(self) -> dict[str, Any]:
        """Return the clean accuracy, and each corruption's accuracy as a mean over the severities."""
        means = {kind: share(correct) for kind, correct in self.correct.items()}
        return {"inputs": len(self.clean), "clean": share(self.clean), **means}


def corruptions(
    model: Model,
    x: Any,
    y: Any,
    *,
    kinds: str | Sequence[str] = tuple(KINDS),
    bounds: Bounds = (0, 1),
    levels: int | None = None,
    channel_axis: ChannelAxis = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Corruptions:
    """Measure accuracy under common corruptions at five severities (Hendrycks and Dietterich 2019).

    The strengths are those of CIFAR-10-C for images of up to 64 pixels on their shorter side, and those of
    ImageNet-C for larger ones. Nothing is searched for, so the result is an average case and no worst one.

    Parameters
    ----------
    model, levels, channel_axis, batch_size, seed, output
        As in `attack`.
    x, y
        Images and their classes.
    kinds
        Any of "noise", "blur", "contrast" and "jpeg", as a list or separated by commas.
    bounds
        The values of black and white, as numbers or per channel. None takes the range of `x`.

    Returns
    -------
    Corruptions
        Which inputs stay correct, with the accuracies and their intervals.

    Raises
    ------
    AdvgeomError
        If there are no inputs, they are no images or lie outside the bounds, or a kind is unknown.

    Examples
    --------
    >>> import torch, advgeom as ag
    >>> x = torch.eye(8).expand(1, 1, 8, 8)
    >>> def model(images):  # class 1 means that some pixel is bright
    ...     return images.amax((1, 2, 3)) - 0.5
    >>> [row["accuracy"] for row in ag.attacks.corruptions(model, x, [1], kinds="contrast").rows()]
    [1.0, 1.0, 0.0, 0.0, 0.0]
    """
    kinds = _known(kinds.split(",") if isinstance(kinds, str) else kinds, KINDS)
    x = x if isinstance(x, Rows) else as_inputs(x)
    if not len(x):
        raise AdvgeomError("There are no inputs to corrupt. Pass some images.")
    corrupter = Corrupter.of(excerpt(x).cpu(), bounds, levels, channel_axis, seed)
    strengths = {kind: corrupter.strengths(kind) for kind in kinds}
    with open_classifier(model, x[:4], output=output, batch_size=batch_size, seed=seed) as classifier:
        labels = classifier.as_labels(class_indices(model, y), len(x)).cpu()
        classifier.require_independent_rows()

        def classify(rows: slice) -> dict[str, Tensor]:
            clean = x[rows].cpu()
            answers = {"clean": classifier.predict(clean)}
            for kind, values in strengths.items():
                answers[kind] = torch.stack([classifier.predict(corrupter(clean, kind, v)) for v in values])
            return answers

        size = chunk_rows(classifier)
        job = Job(
            title="Corrupting",
            parts=[slice(start, start + size) for start in range(0, len(x), size)],
            compute=classify,
            key=lambda: (classifier.fingerprint, x, strengths, bounds, levels, channel_axis),
            replay=lambda rows, _: classifier.logits(x[rows.start : rows.start + classifier.batch_size]),
            seed=seed,
        )
        chunks = list(Runner.current().map(job))
        predicted = {name: torch.cat([chunk[name] for chunk in chunks], -1) for name in ("clean", *kinds)}
        warn_near_chance(predicted["clean"], labels, classifier.classes)
    correct = {name: classes == labels for name, classes in predicted.items()}
    settings = {"levels": levels, "channel_axis": channel_axis, "seed": seed}
    return Corruptions(clean=correct.pop("clean"), correct=correct, strengths=strengths, settings=settings)


@dataclass(frozen=True)
class Corrupter:
    """Applies corruptions to inputs in the user's range and layout, on the CPU."""

    threat: ThreatModel
    layout: ImageLayout
    seed: int

    @staticmethod
    def of(x: Tensor, bounds: Bounds, levels: int | None, axis: ChannelAxis, seed: int) -> "Corrupter":
        """Prepare for inputs like `x`. Their own range stands in for bounds that are not finite."""
        threat = ThreatModel.of(x, bounds=bounds, levels=levels, channel_axis=axis)
        if threat.per_input:
            raise AdvgeomError("bounds differ by input, but must give the values of black and white for all.")
        if not threat.bounded:
            threat = ThreatModel.of(x, bounds=x.aminmax(), channel_axis=axis)
        return Corrupter(threat, ImageLayout.of(threat.shape, threat.channel_axis, "A corruption"), seed)

    def strengths(self, kind: str) -> list[float]:
        """Return the five strengths that suit images of this size."""
        sides = self.layout.to_images(torch.empty(0, *self.threat.shape)).shape[2:]
        return list(KINDS[kind].small if min(sides) <= SMALL_SIDE else KINDS[kind].large)

    def __call__(self, x: Tensor, kind: str, strength: float) -> Tensor:
        """Return corrupted inputs, within the bounds and on the levels."""
        threat = self.threat
        clean, span = threat.flatten(x), threat.upper - threat.lower
        unit = ((clean - threat.lower) / span).nan_to_num(0).clamp(0, 1)
        images = KINDS[kind].apply(self.layout.to_images(threat.unflatten(unit)), strength, self.seed)
        corrupted = threat.lower + span * threat.flatten(self.layout.to_inputs(images))
        return threat.unflatten(threat.nearest_valid(clean, corrupted - clean)).to(x.dtype)


def _known(kinds: Sequence[str], available: dict[str, Any]) -> list[str]:
    """Check the names of some corruptions, and return each once."""
    names = list(dict.fromkeys(str(kind).strip().lower() for kind in kinds))
    if not names or not set(names) <= set(available):
        raise AdvgeomError(f"The corruptions are {names}, but must be some of: {', '.join(available)}.")
    return names
