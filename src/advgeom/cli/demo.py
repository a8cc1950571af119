"""`advgeom demo`."""

import advgeom
from advgeom.cli import audit, options


def demo(out: options.Out = None, overwrite: options.Overwrite = False, seed: options.Seed = 0) -> None:
    """Train a small network on the bundled digits and audit it, offline."""
    out = options.folder(out, "advgeom-demo", overwrite)
    audit.show(advgeom.demo(out=out, overwrite=overwrite, seed=seed), out)
