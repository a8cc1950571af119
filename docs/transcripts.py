"""Runs the tutorials and the glossary, and writes what their code prints and draws back into the manual.

A page's blocks of code run in their order, in an empty folder:

- A `python` block whose first line is a comment with a file's name, such as `# model.py`, becomes that file.
- The other `python` blocks run as the cells of one notebook would.
- Each line of an `sh` block is `advgeom ARGUMENTS` or `python FILE`.

A `text` block that directly follows a block of code is replaced by what that code printed. The PNG files
that the code leaves in the folder are copied to docs/images.
"""

import io
import os
import re
import runpy
import shlex
import shutil
import sys
import tempfile
import textwrap
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from advgeom import cli

DOCS = Path(__file__).resolve().parent
PAGES = [*sorted(DOCS.glob("tutorials/*.md")), DOCS / "glossary.md"]
WIDTH = 88  # of the output, which then fits the site's column without scrolling
BLOCK = re.compile(
    r"(?P<source>^```(?P<language>python|sh)\n(?P<code>.*?)^```\n)(?P<output>\n```text\n.*?^```\n)?",
    re.M | re.S,
)
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def run_page(page, folder):
    """Run a page's code in a folder, and return the page with fresh output, and the names that it defined."""
    names = {}

    def refreshed(block):
        with chdir(folder), redirect_stdout(io.StringIO()) as printed:
            run_block(block["language"], block["code"], names)
        if block["output"] is None:
            return block["source"]
        return f"{block['source']}\n```text\n{wrapped(printed.getvalue())}\n```\n"

    return BLOCK.sub(refreshed, page.read_text("utf-8")), names


def run_block(language, code, names):
    """Do with one block what the reader is asked to."""
    if language == "sh":
        for line in code.replace("\\\n", " ").splitlines():
            run_command(*shlex.split(line, comments=True))
    elif named := FILE_NAME.match(code):
        Path(named[1]).write_text(code, encoding="utf-8")
    else:
        with patch.object(sys, "path", [str(Path.cwd()), *sys.path]):  # A notebook can import its neighbours.
            exec(code, names)


def run_command(program, *arguments):
    """Run a command in this process, which saves importing torch again."""
    if program == "python":
        runpy.run_path(*arguments, run_name="__main__")
        return
    try:
        cli.main(list(arguments))
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"{program} {shlex.join(arguments)} exited with {stop.code}.") from None


def wrapped(output):
    """Break long lines, and drop the padding around tables."""
    lines = (textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in output.splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")


def rewrite(page):
    """Bring a page's output and pictures up to date."""
    with tempfile.TemporaryDirectory() as folder:
        text, _ = run_page(page, folder)
        page.write_text(text, encoding="utf-8")
        for picture in Path(folder).glob("*.png"):
            shutil.copy(picture, DOCS / "images")


if __name__ == "__main__":
    os.environ["COLUMNS"] = str(WIDTH)  # so that the tables do not depend on the terminal
    for page in map(Path, sys.argv[1:] or PAGES):
        rewrite(page)
