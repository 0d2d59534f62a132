import contextlib
import gc
import os
from pathlib import Path

# Before torch loads, and inherited by every process that a test starts: the suite runs in parallel.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")])
)
if Path("/sys/class/net/lo").exists():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="show the GPUs, for tests/gpu")


def pytest_configure(config):
    # The other tests fork, which a process can't do once it has started CUDA.
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        _let_no_waking_thread_preempt()


def _let_no_waking_thread_preempt():
    """With more ranks than cores, gloo's thread would take the core from the one whose lock it
    needs, and spin. Every process that a test starts inherits this, on Linux."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave a million objects that live to the end. Each full garbage collection
    would walk them again, and in a forked process also copy their pages."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
        gc.collect()
        gc.freeze()
        gc.set_threshold(10_000)  # Later imports would set off many collections.


@pytest.fixture(params=["host", "device"])
def placement(request, monkeypatch):
    """With "device", the CPU takes the paths of a GPU."""
    if request.param == "device":
        from as_on_a_gpu import take_the_gpus_paths

        take_the_gpus_paths(monkeypatch)
    return request.param
