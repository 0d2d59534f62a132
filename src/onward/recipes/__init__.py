"""The bundled recipes. Each is a YAML file here, whose `build` names the code beside it."""

from pathlib import Path


def bundled() -> dict[str, Path]:
    """Each recipe's YAML file, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def summary(path: Path) -> str:
    """The comment on the first line of a recipe's YAML file."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("#").strip()
