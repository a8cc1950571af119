"""Laying points out in a plane with umap-learn (McInnes, Healy and Melville 2018), from their distances."""

import warnings
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from advgeom.core.errors import AdvgeomError

MAP_NEIGHBOURS = 15  # UMAP's default, which counts the point itself
FEWEST_POINTS = 4  # that UMAP can lay out
LANDMARKS = 32  # points whose distances to all others give the layout its start
EPOCHS = 200  # UMAP's default for large sets; its 500 for small ones take longer and show the same


def has_umap() -> bool:
    """Tell whether umap-learn is installed, without its slow import."""
    return find_spec("umap") is not None


def require_umap() -> None:
    """Refuse maps before any long work if umap-learn is not installed."""
    if not has_umap():
        raise AdvgeomError("Maps need umap-learn. Install it with: pip install 'advgeom[maps]'")


def lay_out(squares: Tensor, seed: int) -> Tensor:
    """Return two coordinates for each of n points, from the table of their squared distances.

    Each point's nearest points alone decide what lies together. UMAP starts from the principal components
    of the distances to the first few points, so it never needs the activations, which may not fit in memory.
    """
    nearest = squares.topk(min(MAP_NEIGHBOURS, len(squares) - 1), largest=False)
    to_landmarks = squares[:, :LANDMARKS].sqrt()
    threads = torch.get_num_threads()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ImportWarning)  # about its optional TensorFlow
            warnings.filterwarnings("ignore", r"precomputed_knn\[2\]")  # no new points will be added
            warnings.filterwarnings("ignore", "compatibility_layout")  # either of its layouts will do
            from umap import UMAP

            layout = UMAP(
                n_neighbors=nearest.indices.shape[1],
                precomputed_knn=(nearest.indices.numpy(), nearest.values.sqrt().float().numpy()),
                init="pca" if to_landmarks.std(0).any() else "random",
                n_epochs=EPOCHS,
                random_state=np.random.RandomState(seed % 2**32),
                n_jobs=1,
            )
            return torch.from_numpy(layout.fit_transform(to_landmarks.float().numpy()))
    finally:
        torch.set_num_threads(threads)  # Numba's threads, which UMAP starts, change it
