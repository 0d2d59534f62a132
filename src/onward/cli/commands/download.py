from pathlib import Path
from typing import Annotated

import typer

from onward.errors import DamagedCheckpointError, InputError
from onward.location import Url, as_location


def download(
    url: Annotated[str, typer.Argument(help="A run in object storage, or a file or folder of it.")],
    target: Annotated[Path, typer.Argument(help="The new folder or file.")],
) -> None:
    """Copy a run out of object storage, as a plain run folder.

    \b
    Examples:
      onward download s3://bucket/run runs/copy
      onward download s3://bucket/run/results/model model
    """
    from onward.storage.copying_out import download

    if not isinstance(source := as_location(url), Url):
        raise InputError(f"{url} is no URL. Give one such as s3://bucket/run.")
    size, damage = download(source, target)
    print(f"Wrote {target}: {size:,} bytes.")
    if damage:
        raise DamagedCheckpointError(f"{' '.join(damage[:5])} The rest was copied.")
