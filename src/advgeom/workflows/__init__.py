"""Whole jobs, each one call: what the commands of the same names do."""

from advgeom.workflows.train import train

__all__ = ["train"]
