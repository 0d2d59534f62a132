"""A recipe is copied out and kept by its user, so it may only use what stays stable."""

import ast
import importlib
import re

import pytest
import support

SOURCES = sorted((support.ROOT / "src" / "onward" / "recipes").rglob("*.py"))
PAGE = support.ROOT / "docs" / "reference" / "architecture.md"
STABLE = PAGE.read_text().partition("## What stays stable")
PUBLIC_MODULES = re.findall(r"`(onward(?:\.\w+)?)`", STABLE[2].partition("__all__")[0])


def names_from_onward(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def test_recipes_import_only_public_names():
    imported = {
        (module, name)
        for source in SOURCES
        for module, name in names_from_onward(source)
        if re.match(r"onward\b(?!\.recipes)", module)
    }
    public = {
        (module, name)
        for module in PUBLIC_MODULES
        for name in importlib.import_module(module).__all__
    }
    assert ("onward", "Job") in imported and imported - public == set()


@pytest.mark.parametrize(
    ("module", "names"),
    {
        "errors": "needs_extra some suggest warn",
        "text": "read_text decode_text",
        "files": "replace_file writing flush_to_disk",
        "distributed": "World World.on_host World.on_first is_sharded",
        "checkpoint": "store.draft_of store.remove store.commit",
    }.items(),
)
def test_what_released_recipes_import_is_still_there(module, names):
    for name in names.split():
        scope = {}
        exec(f"from onward.{module} import {name.partition('.')[0]}", scope)
        assert callable(eval(name, scope))
