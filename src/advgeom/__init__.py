"""How easily a PyTorch model is fooled, at which layer, and whether the number can be trusted.

Names load on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import Any

from advgeom.core.errors import AdvgeomError, AdvgeomWarning
from advgeom.core.version import __version__

_PACKAGES = ("attacks", "data", "manifold", "networks", "response", "sparse")
_HOMES = {
    "attack": "attacks",
    "calibrate": "attacks",
    "check": "attacks",
    "rubbish": "attacks",
    "Status": "attacks.result",
    "load": "core.results",
    "resumable": "runtime.resuming",
    "workers": "runtime.workers",
    "trace": "manifold",
    "curvature": "response",
    "selectivity": "response",
    "LCA": "sparse",
    "ConvLCA": "sparse",
    "learn_dictionary": "sparse",
    "audit": "workflows",
    "compare": "workflows",
    "demo": "workflows",
    "neurons": "workflows",
    "train": "workflows",
    "reproduce": "papers",
}
__all__ = ["AdvgeomError", "AdvgeomWarning", "__version__"]
__all__ += [*_PACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"advgeom.{name}")
    if name in _HOMES:
        return getattr(import_module(f"advgeom.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'advgeom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
