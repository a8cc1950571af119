"""A whole audit that needs no download."""

from pathlib import Path

from advgeom.core.storage import PathLike
from advgeom.runtime import folder
from advgeom.training.recipes import train
from advgeom.workflows.audit.result import Audit
from advgeom.workflows.audit.run import audit

DATA = "digits"
NETWORK = "network.safetensors"
EPOCHS = 8  # a few seconds on a processor
BATCH_SIZE = 64
MOST_RUBBISH = 100  # half of an audit's, to keep the demo short


def demo(*, out: PathLike | None = None, overwrite: bool = False, samples: int = 500, seed: int = 0) -> Audit:
    """Train a small convolutional network on the bundled digits, and audit it.

    Parameters
    ----------
    out
        The folder for the audit's files and network.safetensors. With None, nothing is written.
    overwrite
        Replace a finished run in `out`.
    samples
        How many test inputs to audit.
    seed
        Decides the training and the audit.

    Returns
    -------
    Audit
        The audit of the network.

    Raises
    ------
    AdvgeomError
        If `out` cannot be written, or holds a finished run.
    """
    if out is not None:
        folder.claim(out, overwrite, NETWORK)
    file = None if out is None else Path(out, NETWORK)
    model = train(
        "conv", DATA, out=file, overwrite=overwrite, epochs=EPOCHS, batch_size=BATCH_SIZE, seed=seed
    )
    return audit(
        file or model,  # By its name, so that the report can suggest commands.
        DATA,
        name="A small conv net",
        out=out,
        overwrite=overwrite,
        samples=samples,
        rubbish=min(samples, MOST_RUBBISH),
        seed=seed,
    )
