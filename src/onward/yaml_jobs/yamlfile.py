"""Reading one YAML file as people save it."""

import re
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onward.errors import InputError
from onward.text import read_text

MAX_YAML_BYTES = 2**20
MAX_YAML_NODES = 20_000
_INVALID = (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError, OverflowError)

# What editors and web pages leave behind, where the parser's own message would point elsewhere.
_SLIPS = {
    r"^[ -]*\xa0|^[\w -]+:\xa0": "It has a no-break space. Type an ordinary one in its place.",
    r"\t": "It has a tab. Use spaces.",
    r"^```": "Remove the lines with ```.",
}


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, max_bytes=MAX_YAML_BYTES)
    try:
        if isinstance(_Checker(text, path).get_single_node(), yaml.MappingNode):
            # OmegaConf's reader, unlike PyYAML's, takes 1e-3 for a number.
            return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(text)))
    except InputError:
        raise
    except _INVALID as error:
        raise InputError(f"{path}{_explain(error, text)}") from None
    raise InputError(f"{path} must hold sections such as `model:` and `training:`.")


class _Checker(yaml.SafeLoader):
    """Counts values as it reads, with aliases expanded: a few of those can stand for billions."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path, self._values = path, 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        # An alias of a node that is still being read holds itself, without end.
        self._sizes.setdefault(node, MAX_YAML_NODES if is_alias else self._values - before + 1)
        if index is not None or not isinstance(parent, yaml.MappingNode):  # It is no key.
            self._values = before + self._sizes[node]
        elif isinstance(node, yaml.ScalarNode) and node.value.startswith("\xa0"):
            # To YAML it is a letter, so a key that it indents would join the wrong section.
            raise yaml.MarkedYAMLError(problem="a no-break space", problem_mark=node.start_mark)
        if self._values > MAX_YAML_NODES:
            raise InputError(f"{self._path} has more than {MAX_YAML_NODES:,} values, the limit.")
        return node


def _explain(error: Exception, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f" is not valid YAML: {error}"
    last = error.problem_mark.line + 1
    lines = enumerate(text.split("\n")[:last], 1)
    for number, line in [(n, line) for n, line in lines if line and line[0] != "#"][-2:]:
        for slip, remedy in _SLIPS.items():
            if re.search(slip, line):
                return f", line {number}: this is not valid YAML. {remedy}"
    return f", line {last}: this is not valid YAML: {error.problem}."
