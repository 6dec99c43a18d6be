"""The site. From the repository's root: `python -m sphinx -W -c docs . build/site`.

The source folder is the root, so that each relative link works both here and in the repository.
"""

from __future__ import annotations

import re
import shutil
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx

project = html_title = "gpm_tf"
root_doc = "README"
include_patterns = ["README.md", "BUILD.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build", "runs"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_math_renderer = "mathml"
html_show_copyright = html_copy_source = False


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Lists the pages in the order of the README's last section, and then any others."""
    if name == root_doc:
        listed = re.findall(r"\]\(([\w/-]+)\.md\)", source[0].rpartition("\n## ")[2])
        pages = dict.fromkeys([*listed, *sorted(app.env.found_docs - {root_doc})])
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def write_formula(writer: Any, node: nodes.Element) -> None:
    """Writes MathML, which browsers show without any script or font from the network."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    writer.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))
