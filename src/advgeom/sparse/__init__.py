"""Sparse coding: the locally competitive algorithm as a layer, and learning its dictionary."""

from advgeom.sparse.layers import LCA, ConvLCA, Inference
from advgeom.sparse.learning import learn_dictionary

__all__ = ["LCA", "ConvLCA", "Inference", "learn_dictionary"]
