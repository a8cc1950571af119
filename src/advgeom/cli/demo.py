"""`advgeom demo`."""

from functools import partial

import advgeom
from advgeom.cli import audit_output, options, pipeline


def demo(
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    seed: options.Seed = 0,
    as_json: pipeline.Json = False,
) -> None:
    """Train a small network on bundled digits and audit it, offline."""
    out = options.folder(out, "advgeom-demo", overwrite)
    pipeline.run(
        partial(advgeom.demo, out=out, overwrite=overwrite, seed=seed), audit_output.show, out, as_json
    )
