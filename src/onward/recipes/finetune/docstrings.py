"""Real text to try the recipe on: short functions of Python's standard library, each answered by
the first line of its docstring.

python -m onward.recipes.finetune.docstrings docstrings.jsonl
"""

import ast
import json
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from onward.files import replace_file

_INSTRUCTION = "Write a one-line docstring for this function."
_MOST_CHARACTERS = 200  # so that a step takes seconds on a CPU


def records() -> Iterator[dict[str, str]]:
    """In Alpaca's form. No answer comes twice, so none that is held out is also trained on."""
    seen = set()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef) or len(node.body) < 2:
                continue
            summary = (ast.get_docstring(node) or "").partition("\n")[0].strip()
            if not summary.endswith(".") or summary in seen:
                continue
            node.body = node.body[1:]
            if len(code := ast.unparse(node)) <= _MOST_CHARACTERS:
                seen.add(summary)
                yield {"instruction": _INSTRUCTION, "input": code, "output": summary}


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-") or Path(sys.argv[1]).exists():
        sys.exit("Usage: python -m onward.recipes.finetune.docstrings NEW_FILE.jsonl")
    replace_file(Path(sys.argv[1]), (json.dumps(record).encode() + b"\n" for record in records()))
