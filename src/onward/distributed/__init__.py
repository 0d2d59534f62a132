"""The ranks of a job. See docs/reference/distributed.md."""

from onward.distributed.shards import is_sharded
from onward.distributed.world import World

__all__ = ["World", "is_sharded"]
