"""The steps of a stream's epoch that came before a fork changed their size or their seed.

A replay of the stream must read them as they were read then. A stream's `origin` lists them in
stretches, each with the index in the epoch at which it ended.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from onward.data.batching import Batching


def after_fork(parent: Mapping[str, Any], position: Mapping[str, Any], now: Batching) -> Any:
    epoch = position["epoch"]
    stretches = [part for part in parent.get("origin", ()) if part["epoch"] == epoch]
    if (parent["seed"], parent["step_size"]) != (now.seed, now.step_size):
        settings = {key: parent[key] for key in ("seed", "step_size", "batch_size")}
        stretches.append({"epoch": epoch, "until": position["index"], **settings})
    return stretches or None


def batching_at(now: Batching, epoch: int, index: int) -> Batching:
    for part in now.origin or ():
        if part["epoch"] == epoch and index < part["until"]:
            size, batches = part["batch_size"], part["step_size"] // part["batch_size"]
            return replace(now, batch_size=size, batches=batches, seed=part["seed"])
    return now


def up_to(now: Batching, epoch: int, index: int) -> Iterator[tuple[int, Batching]]:
    """How many of the epoch's first `index` steps each batching has made."""
    ends = [min(part["until"], index) for part in now.origin or () if part["epoch"] == epoch]
    for start, end in zip([0, *ends], [*ends, index], strict=True):
        yield end - start, batching_at(now, epoch, start)
