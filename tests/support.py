"""What the tests of every area share: running the command, and comparing run folders."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import forked
import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
ONWARD = [sys.executable, "-m", "onward"]


def torchrun(ranks):
    """The command that starts local ranks, which meet on loopback."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]


def shared_data(relative):
    """A file of the real data, which isn't part of the project; the test skips without it."""
    path = Path(os.environ.get("ONWARD_TEST_DATA", ROOT.parent / "shared" / "data")) / relative
    if not path.exists():
        pytest.skip(f"needs {relative} in the folder that ONWARD_TEST_DATA names")
    return path


def run(*command, code=0, timeout=240, **options):
    """Run a command to its end, and return what it printed."""
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=timeout, **options
    )
    output = done.stdout + done.stderr
    assert done.returncode == code, output
    return output


def importing_from(folder):
    """The environment for a process that needs the modules in `folder`."""
    return os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


def onward(*arguments, **options):
    """The command, in a process of its own."""
    return run(*ONWARD, *arguments, **options)


def start(*command, **options):
    """Start a command in a process group of its own."""
    return subprocess.Popen(
        [*map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_until(condition, process=None, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)


def kill_after_a_checkpoint(run_dir, *arguments):
    """Start `onward train ARGUMENTS`, and kill -9 it once it has a checkpoint."""
    command = ["train", *arguments, f"run_dir={run_dir}"]
    forked.onward(*command, kill_when=lambda: checkpoint_steps(run_dir), code=-signal.SIGKILL)


def checkpoint_steps(run_dir):
    return sorted(int(path.name[5:]) for path in Path(run_dir).glob("checkpoints/step-*"))


def checkpoint_path(run_dir, step=None):
    step = checkpoint_steps(run_dir)[-1] if step is None else step
    return Path(run_dir) / "checkpoints" / f"step-{step:09d}"


def files_in(folder):
    """The content of each file below `folder`, by its path there."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def read_log(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def untimed_log(run_dir):
    lines = [
        {key: value for key, value in line.items() if not key.startswith("performance/")}
        for line in read_log(run_dir)
    ]
    return [line for line in lines if len(line) > 1]


def saved_tensors(run_dir):
    """Every tensor of the newest checkpoint, read without Onward, but for the hours."""
    return {
        f"{file.name}:{name}": tensor
        for file in sorted(checkpoint_path(run_dir).glob("*.safetensors"))
        for name, tensor in load_file(file).items()
        if not name.endswith("accum_train_in_hours")
    }


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def assert_same_run(actual, expected):
    """The same last checkpoint, bit for bit, and the same log but for measured times."""
    assert checkpoint_steps(actual)[-1] == checkpoint_steps(expected)[-1]
    assert_same_tensors(saved_tensors(actual), saved_tensors(expected))
    assert untimed_log(actual) == untimed_log(expected)
