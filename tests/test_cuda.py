"""The paths that only a GPU takes."""

import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import support
import torch
import toy

from onward import Callback
from onward.callbacks import PerformanceCallback
from onward.errors import NonFiniteError

# Counted without starting CUDA, which processes that other tests fork couldn't then use.
GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def weighted_loss(model, batch):
    x, y, ids = batch
    return {
        "loss": (model(x).float() - y).square().mean(),
        "weight": (ids % 3).sum(),
        "outputs": (y, y),
    }


job = partial(toy.job, device="cuda", loss_fn=weighted_loss)


@pytest.mark.parametrize(
    "settings",
    [{}, {"grad_clip_max_norm": 1.0, "num_workers": 2}, {"amp": True, "amp_dtype": "bfloat16"}],
)
def test_no_step_waits_for_the_gpu_between_logging_steps(settings):
    class Strict(Callback):
        def on_step_end(self, run):
            torch.cuda.set_sync_debug_mode("error" if 2 <= run.step < 17 else "default")

    never = dict.fromkeys(("summary_freq", "rec_validation_freq"), 99)
    trainer = job(
        callbacks=[Strict(), PerformanceCallback()], data=toy.Noisy(200), **never, **settings
    )
    try:
        assert trainer.fit().metrics["performance/train/latency_mean_ms"] > 0
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("amp", [False, True])
def test_a_resume_is_exact(tmp_path, amp):
    job(tmp_path / "straight", amp=amp).fit()
    term = toy.At(7, lambda run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        job(tmp_path / "resumed", amp=amp, callbacks=[term]).fit()
    job(tmp_path / "resumed", amp=amp).fit()
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_a_nonfinite_step_is_found_before_a_save(tmp_path):
    trainer = toy.dial(torch.tensor([torch.nan]), device="cuda", options={"run_dir": tmp_path})
    with pytest.raises(NonFiniteError, match="step 1,"):
        trainer.fit()
    assert support.checkpoint_steps(tmp_path) == []


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("shard", [False, True])
def test_nccl_ranks_agree_with_one_process(tmp_path, shard):
    script = f"""
import sys, torch
sys.path.insert(0, {str(Path(toy.__file__).parent)!r})
import toy
from onward.sharding import shard
model = lambda: shard(toy.net(), torch.device("cuda")) if {shard} else toy.net()
toy.job({str(tmp_path / "ranks")!r}, device="cuda", model=model).fit()
"""
    (tmp_path / "train.py").write_text(script)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    support.run(*torchrun, tmp_path / "train.py")
    toy.job(tmp_path / "single", device="cuda").fit()
    logs = [support.read_log(tmp_path / name) for name in ("ranks", "single")]
    torch.testing.assert_close(*logs, rtol=0, atol=1e-4)
