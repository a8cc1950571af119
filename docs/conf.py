"""Sphinx's settings for `make site`.

The site is built from the root of the repository, so that every link in the Markdown works in both places.
"""

import re

project = "advgeom"
root_doc = "README"
include_patterns = ["*.md", "docs/**.md"]
exclude_patterns = [".*", "site", "src", "tests"]  # which Sphinx then need not look through
extensions = ["myst_parser"]
myst_heading_anchors = 4  # Headings down to this level get the anchors that GitHub gives them.
smartquotes = False  # They would turn an option's two hyphens into a dash.

html_theme = "furo"
html_title = project
html_copy_source = False
html_show_copyright = False
html_use_index = False

PAGE = re.compile(r"\]\((\S+?)\.md\)")


def add_navigation(app, name, source):
    """Make the sidebar from the README's section "Manual", in which every page must be listed."""
    if name != root_doc:
        return
    manual = source[0].split("\n## Manual\n")[1].split("\n## ")[0]
    for group in manual.split("\n### ")[1:]:
        caption, table = group.split("\n", 1)
        pages = "\n".join(PAGE.findall(table))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def shorten_contents(app, name, source):
    """List the API's classes and functions beside its page, and not each of their methods."""
    if name == "docs/api":
        source[0] = f"---\ntocdepth: 3\n---\n{source[0]}"


def setup(app):
    app.connect("source-read", shorten_contents)
    app.connect("source-read", add_navigation)
