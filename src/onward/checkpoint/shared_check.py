"""Checking a checkpoint on several ranks, so that each file is read once and not by each."""

from functools import partial
from pathlib import Path

from onward.checkpoint.manifest import Manifest, read_manifest, verify_share
from onward.checkpoint.store import locate
from onward.distributed import World


def verify_together(path: Path, world: World) -> Manifest:
    manifest: Manifest = world.on_first(partial(read_manifest, path))
    world.on_all(partial(verify_share, path, manifest, world.rank, world.size))
    return manifest


def locate_together(path: Path, world: World, *, best: bool = False) -> Path:
    """`locate`, on every rank. If some have another path, or a copy of their own at the same
    path, each checks all that it has."""
    mine = path, path.stat().st_ino if path.exists() else None
    if world.any(world.on_first(lambda: mine) != mine):
        return locate(path, best=best)
    return locate(path, best=best, check=partial(verify_together, world=world), look=world.on_first)
