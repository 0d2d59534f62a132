"""The texts of the three default sources."""

import json
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from onward.recipes.download import fetch
from onward.recipes.language.characters import TINY_SHAKESPEARE
from onward.recipes.pretrain.cache import cached


def plays() -> Path:
    return fetch(*TINY_SHAKESPEARE, option="data.sources.plays.path")


def code() -> Path:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return _snapshot("python-code", (path.read_text("utf-8", "replace") for path in modules))


def manual() -> Path:
    from pydoc_data.topics import topics

    return _snapshot("python-manual", (topics[name] for name in sorted(topics)))


def _snapshot(name: str, texts: Iterable[str]) -> Path:
    """Taken once and then kept like a download, so that a run resumes under a newer Python."""

    def write(folder: Path) -> None:
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines), "utf-8")

    return cached(name, write)


DEFAULT_TEXTS: dict[str, Callable[[], Path]] = {"plays": plays, "code": code, "manual": manual}
