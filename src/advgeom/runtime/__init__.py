"""How long work is run: in chunks, resumably, across workers, and into an output folder."""
