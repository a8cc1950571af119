"""Sparse coding: the locally competitive algorithm as a layer, and learning its dictionary."""

from advgeom.sparse.layers import LCA, ConvLCA, Inference, SparseCoder
from advgeom.sparse.learning import learn_dictionary

__all__ = ["LCA", "ConvLCA", "Inference", "SparseCoder", "learn_dictionary"]
