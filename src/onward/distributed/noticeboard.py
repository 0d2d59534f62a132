"""Messages between ranks that need no collective, and so get through while one is stuck."""

import uuid
from typing import Any

import torch.distributed as dist

from onward.distributed.world import World


class Noticeboard:
    """Every rank makes one. Any call may block, if the machine with the job's store is stuck."""

    def __init__(self, world: World) -> None:
        self._name, self._count = f"onward/board/{world.on_first(uuid.uuid4)}", 0
        default: Any = dist.group.WORLD
        # A connection of its own, since the training may be waiting on the job's.
        self._store = default.get_group_store().clone()

    def others_have_beaten(self, *, this_one_has: bool) -> bool:
        """Whether another rank has reported progress since the last call."""
        own = self._count + this_one_has
        self._count = int(self._store.add(f"{self._name}/beats", int(this_one_has)))
        return self._count > own

    def post(self, key: str, content: bytes) -> None:
        self._store.set(f"{self._name}/{key}", content)

    def read(self, key: str) -> bytes | None:
        key = f"{self._name}/{key}"
        return self._store.get(key) if self._store.check([key]) else None
