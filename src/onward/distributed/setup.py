"""Getting a process ready to train: its seed, its device and its process group."""

import os
import random
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from onward.conf import TrainingConf, as_training_conf
from onward.distributed import invariance, srun
from onward.distributed.meta import materialise
from onward.distributed.rendezvous import join
from onward.distributed.shards import is_sharded
from onward.distributed.world import is_joined, timeout_for_new_groups
from onward.errors import InputError

_LONGEST_MINUTES = 20 * 24 * 60  # Sockets count their milliseconds in 32 bits.
_last_setup: list[tuple[object, float]] = []


def setup(conf: TrainingConf) -> torch.device:
    """Seed the generators, join the process group if launched in one, and return the device.

    Call it before building the model, so that the model starts the same every time.
    """
    # Under `onward train --restarts`, the time limit counts from the first start.
    _last_setup[:] = [(conf, float(os.environ.pop("ONWARD_JOB_START", time.monotonic())))]
    conf = as_training_conf(conf)
    device = _prepare(conf.device, conf)
    if conf.rank_invariant:  # Building a model or its data may take sums too.
        torch.set_num_threads(invariance.THREADS)
    torch.manual_seed(conf.seed % 2**64)
    np.random.seed(conf.seed % 2**32)
    random.seed(conf.seed)
    return device


def take_job_start(conf: object) -> float | None:
    """When `setup(conf)` was called, so that a time limit counts the loading of data too."""
    return _last_setup.pop()[1] if _last_setup and _last_setup[0][0] is conf else None


def place(
    modules: Sequence[torch.nn.Module], optimizers: Iterable[Any], conf: TrainingConf
) -> torch.device:
    """The device to train on. If the model, which comes first, is still on the CPU, all the
    modules are moved there. Otherwise they are where the user wants them. What is on the meta
    device gets its memory and its first values."""
    used_on = map(_where_it_is_used, modules[0].parameters())
    elsewhere = [device for device in used_on if device.type != "cpu"]
    name = str(elsewhere[0]) if elsewhere and conf.device == "auto" else conf.device
    device, optimizers = _prepare(name, conf), [*optimizers]
    _limit_waits_in_meshes(modules, conf)
    materialise(modules, optimizers, device, conf.seed)
    if not elsewhere or device.type == "cpu":
        for module in modules:
            module.to(device)
        if elsewhere or device.type != "cpu":
            for optimizer in optimizers:  # Loading puts its state beside its parameters.
                optimizer.load_state_dict(optimizer.state_dict())
    return device


def _where_it_is_used(weight: Any) -> torch.device:
    """With CPUOffloadPolicy, FSDP2 keeps a shard on the CPU, and refuses one that was moved."""
    if is_sharded(weight) and (weight.is_cpu or weight.is_meta):
        return torch.device(weight.device_mesh.device_type)
    return torch.device("cpu" if weight.is_meta else weight.device)


def _limit_waits_in_meshes(modules: Sequence[torch.nn.Module], conf: TrainingConf) -> None:
    """torch makes a mesh's groups with its own timeout, whatever the default group's is."""
    if conf.collective_timeout_minutes is None or not is_joined():
        return
    weights: list[Any] = [weight for module in modules for weight in module.parameters()]
    for mesh in {weight.device_mesh for weight in weights if is_sharded(weight)}:
        for group in mesh.get_all_groups() if mesh.get_coordinate() is not None else ():
            group.set_timeout(timeout_for_new_groups())


def _prepare(name: str, conf: TrainingConf) -> torch.device:
    """Choose the device and join the process group."""
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if conf.deterministic or conf.rank_invariant:
            _use_deterministic_kernels()
    minutes = conf.collective_timeout_minutes
    join(device, None if minutes is None else timedelta(minutes=min(minutes, _LONGEST_MINUTES)))
    return device


def _use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False  # It would choose kernels by the clock.
    # Autograd orders its sums by counters that each thread keeps. Second derivatives that a GPU's
    # own thread had built would be added up in an order that depends on the process's past.
    torch.autograd.set_multithreading_enabled(False)
    # Filling only finds reads of memory that nothing wrote, at a kernel for each allocation.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(
            f'device must be "auto" or a device such as "cpu" or "cuda:1", not {name!r}.'
        ) from None
    if device.type != "cuda":
        return device
    index = _own_gpu() if device.index is None else device.index
    if index >= (found := torch.cuda.device_count()):
        raise InputError(
            f"This process needs the device cuda:{index}, but torch sees {found} GPUs. "
            'Start no more ranks than there are GPUs, or set device to "cpu".'
        )
    return torch.device("cuda", index)


def _own_gpu() -> int:
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    if not torch.cuda.is_available():
        return 0
    current = torch.cuda.current_device()
    if current == 0 and not is_joined() and (task := srun.this_task()):
        # A task sees all of its node's GPUs, or with --gpus-per-task and --gpu-bind only its own.
        return task.local_rank % torch.cuda.device_count()
    return current
