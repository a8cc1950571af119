"""The parts of the audit's report that answer to the reader: the budget slider, the inputs and the maps.

Python computes every number and embeds it as JSON. The scripts only count, filter, sort and draw.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
OWN_SCRIPTS = ("parts.js", "detail.js", "inputs.js", "slider.js", "map.js")  # each uses those before it
SCRIPTS = [FOLDER / "vendor" / "chart.umd.min.js", *(FOLDER / name for name in OWN_SCRIPTS)]
