"""Getting a process ready to train: its seed, its device and its process group."""

import os
import random
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from onward.conf import TrainingConf, as_training_conf
from onward.distributed.rendezvous import join
from onward.errors import InputError

_last_setup: list[tuple[object, float]] = []


def setup(conf: TrainingConf) -> torch.device:
    """Seed the generators, join the process group if launched in one, and return the device.

    Call it before building the model, so that the model starts the same every time.
    """
    _last_setup[:] = [(conf, time.monotonic())]
    conf = as_training_conf(conf)
    device = _prepare(conf.device, conf)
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
    modules are moved there. Otherwise they are where the user wants them."""
    elsewhere = [weight.device for weight in modules[0].parameters() if not weight.is_cpu]
    name = str(elsewhere[0]) if elsewhere and conf.device == "auto" else conf.device
    device = _prepare(name, conf)
    if not elsewhere or device.type == "cpu":
        for module in modules:
            module.to(device)
        if elsewhere or device.type != "cpu":
            for optimizer in optimizers:  # Loading puts its state beside its parameters.
                optimizer.load_state_dict(optimizer.state_dict())
    return device


def _prepare(name: str, conf: TrainingConf) -> torch.device:
    """Choose the device and join the process group."""
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if conf.deterministic:
            _use_deterministic_kernels()
    join(device)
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
    index = device.index
    if index is None:
        current = torch.cuda.current_device() if torch.cuda.is_available() else 0
        index = int(os.environ.get("LOCAL_RANK", current))
    if index >= (found := torch.cuda.device_count()):
        raise InputError(
            f"This process needs the device cuda:{index}, but torch sees {found} GPUs. "
            'Start no more ranks than there are GPUs, or set device to "cpu".'
        )
    return torch.device("cuda", index)
