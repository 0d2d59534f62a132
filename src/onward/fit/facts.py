"""What a resume compares with its checkpoint. The keys are saved, so they never change. Their
wording is only for messages, and may."""

import platform
from collections.abc import Mapping
from typing import Any

import torch

from onward.callbacks.run import Run
from onward.checkpoint.manifest import MODEL_FILE
from onward.checkpoint.reader import Checkpoint
from onward.data.batching import Batching
from onward.data.differences import DESCRIBED_BY_PART
from onward.data.feed import Feed
from onward.distributed import is_sharded
from onward.distributed.mesh import data_ranks, slices
from onward.errors import some, warn
from onward.state.inventory import replicated_modules
from onward.torchutil.tree import digest

_WORDING = {
    "seed": "the seed",
    "step_size": "the step size (batch_size × grad_agg_freq)",
    "later_step_sizes": "the step size after given steps (grad_agg_schedule)",
    "first_epoch_batches": "the number of batches in the first epoch",
    "dataset_length": "the dataset's length",
    "epoch_length": "the number of examples in an epoch",
    "order": "the order",
    "ranks": "the number of ranks",
    "data_ranks": "the size of data_mesh",
    "layout": "the model's layout",
    "threads": "the number of threads",
    "device": "the device",
    "hardware": "the processor",
}
_VALUE_WORDING = {
    "any": "left open by rank_invariant",
    "sequential": "not shuffled",
    "stream": "a stream's",
    "mixture": "a mixture's",
    "batches": "a batch sampler's",
}
OPTIONAL = ("later_step_sizes", "shuffle_buffer")
"""An identity has these only where they apply."""


def identity_of(batching: Batching, feed: Feed) -> dict[str, Any]:
    """What decides each step's examples and random numbers. A resume refuses a change."""
    identity = {"seed": batching.seed, "step_size": batching.step_size, **feed.identity()}
    later = [[step, batching.step_sizes.size(step)] for step in batching.schedule]
    only_some_have = {"later_step_sizes": later, "origin": batching.origin}
    return identity | {key: value for key, value in only_some_have.items() if value}


def setting_of(run: Run) -> dict[str, Any]:
    """What may change at a resume, but decides the last bits."""
    conf = run.conf
    # Other runs have no such keys, since their traces hold a hash of all this.
    only_some_have = {"data_ranks": slices() and len(data_ranks()), "layout": _layout(run)}
    return {key: value for key, value in only_some_have.items() if value} | {
        "ranks": "any" if conf.rank_invariant else run.world_size,
        "threads": torch.get_num_threads(),
        "device": run.device.type,
        "hardware": _hardware(run.device),
        "torch": str(torch.__version__),
        "batch_size": conf.batch_size,
        "autocast": conf.amp_dtype if conf.amp else "off",
        "grad_clip_max_norm": conf.grad_clip_max_norm,
        "skip_steps": sorted({*conf.skip_steps}),
    }


def _layout(run: Run) -> str | None:
    """The shapes of the DTensors' meshes, and a hash of how each is cut."""
    modules = replicated_modules(run.state).values()
    sharded: list[Any] = [p for module in modules for p in module.parameters() if is_sharded(p)]
    if sharded and run.conf.rank_invariant:
        return "sharded"
    meshes = sorted({"x".join(map(str, p.device_mesh.shape)) for p in sharded})
    cuts = [[getattr(kind, "dim", -1) for kind in p.placements] for p in sharded]
    return f"mesh {'+'.join(meshes)} ({digest(cuts)[:6]})" if sharded else None


def saved_setting(checkpoint: Checkpoint, now: Mapping[str, Any]) -> dict[str, Any]:
    """An older run didn't note its layout. If it had shards, they pass for the present ones."""
    had_shards = MODEL_FILE not in checkpoint.manifest.files
    assumed = {"layout": now["layout"]} if had_shards and "layout" in now else {}
    return assumed | dict(checkpoint.read("run")["setting"])


def changes_of_setting(saved: Mapping[str, Any], now: Mapping[str, Any], step: int) -> list[str]:
    """For going on from `step`. A change of the steps to skip that comes too late is warned of."""
    # Older checkpoints don't have these two.
    saved = {"hardware": now["hardware"], "skip_steps": []} | dict(saved)
    if late := sorted(n for n in {*now["skip_steps"]} - {*saved["skip_steps"]} if n <= step):
        warn(
            f"skip_steps has {some(late)}, but the run goes on after step {step}. To leave out a "
            "step that has been taken, fork from a checkpoint before it, with fork_from."
        )

    def still_to_come(setting: Mapping[str, Any]) -> dict[str, Any]:
        steps = some((n for n in setting["skip_steps"] if n > step), 1000)
        return {**setting, "skip_steps": f"[{steps}]"}

    return changes_between(still_to_come(saved), still_to_come(now))


def _hardware(device: torch.device) -> str:
    """Libraries choose their kernels by it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    known: Any = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.11 may not have it
    name = known.get("cpu_name", platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def changes_between(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A key that only one side has is a change too, so that none can pass unseen. A new key needs
    its value for older runs in checkpoint/migrations.py."""
    return [
        change
        for key in {**now, **saved}
        if key not in saved or key not in now or saved[key] != now[key]
        for change in _describe(key, saved, now)
    ]


def _describe(key: str, saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if key in DESCRIBED_BY_PART:
        return DESCRIBED_BY_PART[key](saved.get(key, {}), now.get(key, {}))
    absent = "not set" if key in (*OPTIONAL, "data_ranks") else "unknown"
    absent = "whole" if key == "layout" else absent
    before, after = (
        _VALUE_WORDING.get(str(v), v) for v in (saved.get(key, absent), now.get(key, absent))
    )
    return [f"{_WORDING.get(key, key)} was {before} and is now {after}"]
