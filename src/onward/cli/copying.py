"""Copying a bundled recipe out, as the start of a project of one's own."""

import ast
import re
from pathlib import Path

import yaml

from onward import recipes
from onward.errors import InputError, some, suggest
from onward.files import writing

_HOME = Path(recipes.__file__).parent
_PACKAGE = re.compile(r"\bonward\.recipes\b")
_MEMBER = re.compile(r"\bonward\.recipes\.(\w+)")


def copy_recipe(name: str, folder: Path) -> list[Path]:
    """Write the recipe's YAML file, which comes first in the result, and the code it needs."""
    bundled = recipes.bundled()
    if name not in bundled:
        raise InputError(f"There is no recipe {name!r}. {suggest(name, bundled)}")
    # A package of its own, since a bare wave.py, say, would hide the standard library's.
    package = f"my_{name}"
    files = {}
    for source in _needed(bundled[name]):
        content = source.read_bytes()
        if source.suffix in (".py", ".yaml"):
            content = _PACKAGE.sub(package, content.decode()).encode()
        beside = source.parent == _HOME and source.suffix == ".yaml"
        files[folder / ("" if beside else package) / source.relative_to(_HOME)] = content
    files[folder / package / "__init__.py"] = f'"""The code of {name}.yaml."""\n'.encode()

    taken = [path for path in files if path.exists() or path.is_symlink()]
    taken += [path for path in (folder, folder / package) if path.is_file()]
    if taken:
        raise InputError(
            f"Nothing was copied, as it would replace {some(taken, 3)}. Choose another folder."
        )
    for path, content in files.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    return [*files]


def _needed(recipe: Path) -> list[Path]:
    needed = [recipe]
    for source in needed:
        needed += [path for path in dict.fromkeys(_named_in(source)) if path not in needed]
    return needed


def _named_in(source: Path) -> list[Path]:
    if source.suffix not in (".py", ".yaml"):
        return []
    text = source.read_text(encoding="utf-8")
    names, found = _MEMBER.findall(text), []
    if source.suffix == ".yaml":
        found += [_HOME / f"{entry}.yaml" for entry in yaml.safe_load(text).get("defaults", ())]
    else:
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module == recipes.__name__:
                names += [alias.name for alias in node.names]
    for name in names:
        found += [_HOME / f"{name}.py", *sorted((_HOME / name).rglob("*"))]
    return [path for path in found if path.is_file() and "__pycache__" not in path.parts]
