"""The site's settings. Its source folder is the repository's root, so that links work here and on GitHub."""

import fmpgnn

project, release = "fmpgnn", fmpgnn.__version__
copyright = "the fmpgnn contributors"
extensions = ["myst_parser"]
html_theme, html_title = "furo", "fmpgnn"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/**"]
myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]

CONTENTS = {
    "Tutorials": "tutorials/nodes tutorials/molecules tutorials/long-reach tutorials/recommendation "
    "tutorials/own-filters tutorials/own-tables",
    "Guides": "quickstart layers kinds-of-graph reach own-graphs large-graphs experiments",
    "Measurements": "scoreboard results performance",
    "Reference": "api mathematics limits development ../CHANGELOG",
}


def add_contents(app, name, source):
    """Here rather than in the README, where GitHub would show it."""
    if name == root_doc:
        for caption, pages in CONTENTS.items():
            entries = "\n".join(f"docs/{page}" for page in pages.split())
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def setup(app):
    app.connect("source-read", add_contents)
