"""Sparse coding: the locally competitive algorithm as a layer, and learning its dictionary."""

from advgeom.sparse.layers import LCA, ConvLCA, Inference

__all__ = ["LCA", "ConvLCA", "Inference"]
