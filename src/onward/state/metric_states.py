"""What becomes of the ranks' metrics when a run resumes on another number of ranks.

Every rank has by then been given rank 0's state, which would count that many times and lose the
others'. So rank 0 takes in what all had, and the others start empty. With a `data_mesh`, each
slice of it counts by itself, so each has such a first rank.
"""

from typing import Any

from onward.checkpoint.reader import Checkpoint
from onward.distributed.mesh import data_world
from onward.errors import warn_of_change
from onward.metrics.base import Metric, merge_states
from onward.state.inventory import Inventory
from onward.state.saved_ranks import saved_data_ranks


def merge_metric_states(inventory: Inventory, checkpoint: Checkpoint) -> None:
    metrics = {name: owner for name, owner in inventory.owners.items() if _is_metric(owner)}
    sections = checkpoint.sections()
    before, peers = saved_data_ranks(checkpoint), data_world()
    if not metrics or "found" not in sections or len(before) == peers.size:
        return
    if peers.rank != 0:
        for metric in metrics.values():
            metric.reset()
        return
    for rank in before[1:]:
        found = checkpoint.read("found", rank=rank)
        for name, metric in metrics.items():
            theirs = {key: entry["value"] for key, entry in found.get(name, {}).items()}
            if not isinstance(metric, Metric):
                _merge_torchmetrics(name, metric, theirs)
            else:
                merge_states(
                    metric, checkpoint.read(name, rank=rank) if name in sections else theirs
                )


def _is_metric(owner: Any) -> bool:
    return isinstance(owner, Metric) or hasattr(type(owner), "metric_state")


def _merge_torchmetrics(name: str, metric: Any, theirs: dict[str, Any]) -> None:
    if not theirs.keys() & metric.metric_state.keys():
        return
    empty = metric.clone()
    empty.reset()
    try:
        metric.merge_state({k: theirs.get(k, v) for k, v in empty.metric_state.items()})
    except (RuntimeError, TypeError) as error:
        warn_of_change(f"The metric {name} keeps only what rank 0 had: {error}")
