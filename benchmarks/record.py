"""The rows of a run: as lines of a CSV file, and as lines of the manual's tables."""

import csv
import platform
import re
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent
RESULTS = HERE / "results.csv"
PAGE = HERE.parent / "docs" / "benchmarks.md"
HEADER = "| case | size | time | against | its time | ratio | quality |\n|---|---|--:|---|--:|--:|---|"
NO_AVX512_HEADING = "## Without AVX-512"  # The page's rows in this section are those of the second process.


def machine():
    """Return what every row records about the run that it comes from."""
    described = subprocess.run(["git", "describe", "--always"], cwd=HERE, capture_output=True, text=True)
    return {
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "commit": described.stdout.strip(),
    }


def entry(name, row):
    return {
        "case": name,
        "size": row.size,
        "seconds": f"{row.ours:.4g}",
        "against": row.against,
        "its_seconds": f"{row.theirs:.4g}" if row.theirs else "",
        "quality": row.note,
    }


def append(path, entry):
    is_new = not path.exists()
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, entry, lineterminator="\n")
        if is_new:
            writer.writeheader()
        writer.writerow(entry)


def spoken(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def markdown(entry):
    ours, their_cells = float(entry["seconds"]), ["", ""]
    if entry["its_seconds"]:
        theirs = float(entry["its_seconds"])
        their_cells = [spoken(theirs), f"{theirs / ours:.{2 if theirs < ours else 1}f}"]
    cells = (
        f"`{entry['case']}`",
        entry["size"],
        spoken(ours),
        entry["against"],
        *their_cells,
        entry["quality"],
    )
    return f"| {' | '.join(cells)} |"


def renewed(page):
    """Return a page's text with each row replaced by the recorded one of the same case and size.

    Where a case has several peers, that is the row of the peer on the page, or else the fastest.
    """
    with RESULTS.open(newline="") as file:
        entries = list(csv.DictReader(file))
    lines, instructions = [], entries[0]["instructions"]
    for line in page.splitlines():
        if line.startswith("## "):
            instructions = "AVX2" if line == NO_AVX512_HEADING else entries[0]["instructions"]
        if cells := re.match(r"\| `([^`]+/[^`]+)` \| (.*?) \| .*? \| (.*?) \|", line):
            case, size, against = cells.groups()
            rows = [
                e for e in entries if (e["case"], e["size"], e["instructions"]) == (case, size, instructions)
            ]
            if not rows:
                raise LookupError(
                    f"{RESULTS.name} has no row for {case} of size {size!r} with {instructions}."
                )
            line = markdown(min(rows, key=lambda e: (e["against"] != against, float(e["its_seconds"] or 0))))
        lines.append(line)
    return "\n".join(lines) + "\n"


def renew_page():
    PAGE.write_text(renewed(PAGE.read_text()))
