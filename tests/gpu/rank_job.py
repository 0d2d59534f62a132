"""One rank of the toy job. Arguments: the run folder, "shards", "replicas" or "invariant", and a
step at which to be preempted."""

import os
import signal
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import toy

from onward import Callback
from onward.distributed.fsdp import shard

run_dir, kind, last_step = sys.argv[1:]
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
# NCCL lets two ranks share a GPU only if it takes them for two machines.
if torch.cuda.device_count() == 1:
    os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_IB_DISABLE="1")
os.environ["NCCL_SOCKET_IFNAME"] = "lo"


class ForbidWaiting(Callback):
    def on_step_end(self, run):
        assert torch.distributed.get_backend() == "nccl"
        # Nothing is due between the ends of steps 1 and 3.
        torch.cuda.set_sync_debug_mode("error" if run.step in (1, 2) else "default")


toy.job(
    run_dir,
    device=str(device),
    model=lambda: shard(toy.net(), device) if kind == "shards" else toy.net(),
    grad_clip_max_norm=1.0,
    rank_invariant=kind == "invariant",
    callbacks=[
        *([] if kind == "invariant" else [ForbidWaiting()]),
        toy.At(int(last_step), lambda run: signal.raise_signal(signal.SIGTERM)),
    ],
).fit()
