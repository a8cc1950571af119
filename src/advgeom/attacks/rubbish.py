"""Rubbish examples: noise that a classifier is sure about."""

from dataclasses import replace
from typing import Any, Literal

import torch

from advgeom.attacks.domain import Domain
from advgeom.attacks.pgd import SignDescent
from advgeom.attacks.result import Adversarial
from advgeom.attacks.run import search
from advgeom.core.errors import AdvgeomError
from advgeom.core.rows import Rows, excerpt
from advgeom.core.validation import Bounds, as_inputs, require_count
from advgeom.models.borrowing import Model
from advgeom.models.classifier import open_classifier
from advgeom.models.outputs import Selector


def rubbish(
    model: Model,
    like: Any,
    *,
    n: int = 1000,
    start: Literal["uniform", "pixels"] = "uniform",
    confidence: float = 0.95,
    targeted: bool = True,
    temperature: float = 1.0,
    steps: int = 500,
    bounds: Bounds = (0, 1),
    levels: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    output: Selector = None,
) -> Adversarial:
    """Draw `n` noise inputs and push each until one class has `confidence` (Pócoš et al. 2022).

    "uniform" draws each feature between its bounds (without bounds, within the range of `like`).
    "pixels" takes each pixel from the same place in a random row of `like`. Targets are the classes
    in turn; with targeted=False each input goes to the class that already leads. Steps follow the
    gradient's sign and are 1/255 of the range, so that the noise changes little. Of inputs that stay
    on disk, an evenly spread excerpt is used.
    """
    like = excerpt(like) if isinstance(like, Rows) else as_inputs(like, "like")
    require_count("n", n, 0)
    if start not in ("uniform", "pixels"):
        raise AdvgeomError(f'start is {start!r}, but must be "uniform" or "pixels".')
    if not len(like) or confidence is None:
        raise AdvgeomError("Rubbish needs at least one input in `like`, and a confidence such as 0.95.")
    with open_classifier(model, like, output=output, batch_size=batch_size, seed=seed) as net:
        domain, flat = Domain(like, bounds, levels, like.device), like.flatten(1)
        lower = domain.lower.where(domain.lower.isfinite(), flat.amin(0))
        upper = domain.upper.where(domain.upper.isfinite(), flat.amax(0))
        generator = torch.Generator().manual_seed(int(seed))
        if start == "uniform":
            draws = lower.lerp(upper, torch.rand(n, flat.shape[1], generator=generator).to(lower))
        else:
            donors = torch.randint(len(like), (n, flat.shape[1] // domain.channels), generator=generator)
            draws = flat.gather(0, donors.repeat(1, domain.channels).to(like.device)).to(lower)
        x = domain.snap(draws, torch.zeros_like(draws)).to(like.dtype).view(n, *domain.shape)
        method = SignDescent(step_size=(float((upper - lower).max()) or 1) / 255, steps=steps)
        target = torch.arange(n) % net.classes if targeted else None
        options: dict[str, Any] = {
            "temperature": temperature,
            "bounds": bounds,
            "levels": levels,
            "seed": seed,
        }
        result = search(net, x, None, method, target=target, confidence=confidence, **options)
    return replace(result, settings={**result.settings, "start": start})
