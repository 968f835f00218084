"""Sphinx's settings. The site is built from the repository's root, so that one link serves a Git host too."""

import sys
from pathlib import Path

import bayes_jax

sys.path.insert(0, str(Path(__file__).with_name("extensions")))

project = "bayes_jax"
release = bayes_jax.__version__

root_doc = "README"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "notebooks/*.md",
    "notebooks/*.ipynb",
]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "navigation", "reference", "mathml"]
nitpicky = True

myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_space = myst_dmath_allow_digits = False
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks are stored with their outputs, and the tests run them.

default_role = "literal"
add_module_names = toc_object_entries = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The extension `reference` shows them as the source has them.
napoleon_use_ivar = True
maximum_signature_line_length = 90

html_theme = "furo"
html_title = f"bayes_jax {release}"
html_math_renderer = "mathml"
html_copy_source = html_show_copyright = False
