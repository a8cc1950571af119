"""A whole audit that needs no download."""

from dataclasses import replace
from pathlib import Path

from advgeom.core.storage import PathLike
from advgeom.data import load
from advgeom.runtime import folder
from advgeom.training.recipes import train
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.audit.run import audit

NETWORK = "network.safetensors"


def demo(*, out: PathLike | None = None, overwrite: bool = False, samples: int = 500, seed: int = 0) -> Audit:
    """Train a small conv net on the bundled digits and audit it. `out` also receives the network."""
    if out is not None:
        folder.claim(out, overwrite, NETWORK)
    digits, file = replace(load("digits"), name="MNIST digits"), None if out is None else Path(out, NETWORK)
    model = train("conv", digits, out=file, overwrite=overwrite, epochs=8, batch_size=64, seed=seed)
    options: dict = {"samples": samples, "rubbish": min(samples, 100), "seed": seed}
    return audit(model, digits, name="A small conv net", out=out, overwrite=overwrite, **options)
