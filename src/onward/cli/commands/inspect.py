import json
import math
from typing import Annotated

import typer


def inspect(
    file: Annotated[str, typer.Argument(help="A safetensors file, a checkpoint or a run folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the training record and the tensors of saved weights, without loading them."""
    from onward.weights import describe

    found = describe(file)
    if as_json:
        tensors = {name: {"dtype": d, "shape": s} for name, (d, s) in found.tensors.items()}
        shown: dict[str, object] = {"record": found.stats and vars(found.stats), "tensors": tensors}
        if found.frozen_files:
            shown["frozen_files"] = {str(path): size for path, size in found.frozen_files.items()}
        if found.left_out:
            shown["left_out"] = found.left_out
        print(json.dumps(shown))
        return
    if found.stats is None:
        print("This file has no training record.")
    else:
        print(f"iterations      {found.stats.iterations}")
        print(f"image samples   {found.stats.image_samples}")
        print(f"video samples   {found.stats.video_samples}")
        print(f"training hours  {found.stats.training_hours:.6g}")
    for path, size in found.frozen_files.items():
        print(f"frozen file     {path} ({size:,} bytes)")
    if found.left_out:
        print(
            f"This is what was trained. {len(found.left_out)} tensors are left to the base model."
        )
    values = sum(math.prod(shape) for _, shape in found.tensors.values())
    print(f"\n{len(found.tensors)} tensors, {values:,} values")
    width = max(map(len, found.tensors), default=0)
    for name, (dtype, shape) in found.tensors.items():
        # A name from a stranger's file must not be able to drive the terminal.
        print(f"  {name if name.isprintable() else ascii(name):{width}}  {dtype:9} {shape}")
