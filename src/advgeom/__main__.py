"""Lets `python -m advgeom` run the command line."""

from advgeom.cli import main

main()
