"""Reading one YAML file as people save it."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onward.errors import InputError
from onward.text import read_text

MAX_YAML_BYTES = 2**20
MAX_YAML_NODES = 20_000

# What editors and web pages leave behind, where the parser's own message would point elsewhere.
_SLIPS = {
    r"^[ -]*\xa0|^[\w -]+:\xa0": "It has a no-break space. Type an ordinary one in its place.",
    r"\t": "It has a tab. Use spaces.",
    r"^```": "Remove the lines with ```.",
}


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, max_bytes=MAX_YAML_BYTES)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must hold sections such as `model:` and `training:`.")
        _check_nodes(root, path)
        # OmegaConf's reader, unlike PyYAML's, takes 1e-3 for a number.
        job: Any = OmegaConf.to_container(OmegaConf.create(text))
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}{_explain(error, text)}") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    return dict(job)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    if error.problem_mark is None:
        return f" is not valid YAML: {error.problem}."
    last = error.problem_mark.line + 1
    nearby = [*enumerate(text.split("\n")[:last], 1)][-2:]
    for number, line in nearby:
        for slip, remedy in _SLIPS.items():
            if re.search(slip, line):
                return f", line {number}: this is not valid YAML. {remedy}"
    return f", line {last}: this is not valid YAML: {error.problem}."


def _check_nodes(root: yaml.Node, path: Path) -> None:
    """Aliases can make a few lines stand for billions of values."""
    pending = [root]
    for _ in range(MAX_YAML_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]
            for key, _ in node.value:
                # To YAML it is a letter, so a line that it indents would join the wrong section.
                if str(key.value).startswith("\xa0"):
                    raise yaml.MarkedYAMLError(
                        problem="a no-break space", problem_mark=key.start_mark
                    )
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
    raise InputError(f"{path} has more than {MAX_YAML_NODES:,} values, which is the limit.")
