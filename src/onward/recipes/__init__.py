"""The bundled recipes. Each is a YAML file here, whose `build` names the code beside it."""

from pathlib import Path


def bundled() -> dict[str, Path]:
    """Each recipe's YAML file, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
