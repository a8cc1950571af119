"""Labelled data sets (by name, from files or from Python objects), and natural image patches."""

from advgeom.data.dataset import Data
from advgeom.data.natural import natural_patches
from advgeom.data.published import home
from advgeom.data.rules import ColumnRules
from advgeom.data.schema import Schema
from advgeom.data.sources import Source, load, stream

__all__ = ["ColumnRules", "Data", "Schema", "Source", "home", "load", "natural_patches", "stream"]
