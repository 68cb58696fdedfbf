"""Sphinx's settings. `make docs` builds the manual."""

from typing import Any

project = html_title = "torchrl_llm"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4

# Docstrings mark code as Markdown does.
default_role = "literal"
napoleon_use_ivar = True
autodoc_inherit_docstrings = False
autodoc_typehints = "none"


def _skip_foreign_members(app: Any, kind: str, name: str, member: Any, *others: Any) -> bool | None:
    """Our classes inherit hundreds of methods from torch and TorchRL, which document them."""
    if name.endswith("_extra_state"):
        return True
    origin = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return None if origin.startswith("torchrl_llm") else True


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _skip_foreign_members)
