"""How Sphinx builds the manual as a site. The pages stay plain Markdown, to read in a checkout."""

import re
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.ext.napoleon import Config, GoogleDocstring

import onward

project = "Onward"
release = onward.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]

myst_heading_anchors = 4  # The same anchors as a forge gives the headings.
smartquotes_action = "D"  # Only dashes, since a quoted word is often a string to type.
highlight_language = "none"

default_role = "code"  # Docstrings quote code in single backticks, as Markdown does.
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False  # Or each callback would repeat the hooks.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Onward {release}"
html_show_copyright = False
html_copy_source = False

_LOCAL_LINK = re.compile(r"\[([^\[\]]*)\]\((?!\w+:|#)([^)\s]+)\)")


def _rebase_links(app: Sphinx, included: Path, page: str, text: list[str]) -> None:
    """The README's links start at the repository's root, and the front page lies in docs/."""

    def rebased(link: re.Match[str]) -> str:
        label, target = link.groups()
        inside = target.startswith("docs/")
        return f"[{label}]({target.removeprefix('docs/') if inside else '../' + target})"

    text[0] = _LOCAL_LINK.sub(rebased, text[0])
    _adapt_links(app, page, text)


def _adapt_links(app: Sphinx, page: str, text: list[str]) -> None:
    """The site offers a linked file for download. Two other kinds of link need help."""

    def adapted(link: re.Match[str]) -> str:
        path, mark, anchor = link[2].partition("#")
        target = ((app.srcdir / page).parent / path).resolve()
        if target == app.srcdir.parent / "README.md":
            return f"[{link[1]}](/index.md{mark}{anchor})"
        return link[1] if target.is_dir() else link[0]  # The site has no page for a folder.

    text[0] = _LOCAL_LINK.sub(adapted, text[0])


def _convert_docstring(
    app: Sphinx, kind: str, name: str, obj: Any, options: Any, lines: list[str]
) -> None:
    if kind == "module":  # The page introduces it in place of its first line.
        del lines[:1]
    # |x| is an absolute value here, where Sphinx would look for a substitution.
    escaped = [re.sub(r"(`.*?`)|\|", lambda found: found[1] or r"\|", line) for line in lines]
    # As an extension, napoleon would take what precedes an attribute's first colon for its type.
    lines[:] = GoogleDocstring(escaped, Config(napoleon_use_ivar=True)).lines()


def _tidy_signature(
    app: Sphinx, kind: str, name: str, obj: Any, options: Any, signature: str | None, returns: str
) -> tuple[str, str] | None:
    if signature is None:
        return None
    if "**given" in signature:  # A config's check of its keys. The keys have a page of their own.
        return "(**keys)", returns
    # Sphinx can't parse a signature in which a default has such a repr.
    return re.sub(r"<factory>|<function \S+>", "...", signature), returns


def setup(app: Sphinx) -> None:
    app.connect("include-read", _rebase_links)
    app.connect("source-read", _adapt_links)
    app.connect("autodoc-process-docstring", _convert_docstring)
    app.connect("autodoc-process-signature", _tidy_signature)
