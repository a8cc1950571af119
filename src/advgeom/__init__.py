"""How easily a PyTorch model is fooled, at which layer, and whether the number can be trusted.

Names load on first use, so that importing the package does not import torch. `__init__.pyi` lists them.

To read the code, start at `workflows/audit/stages.py`, which lists the stages of an audit. Then:

- Success is decided in `attacks/judging.py`, from the answers of `models/classifier/`.
- A new norm starts in `threat/norms.py`.
- A new statistic of the trace starts in `manifold/measures.py`.
- What happens when a run is killed is told in `runtime/__init__.py`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
