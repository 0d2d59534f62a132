"""Several ranks: time against hand-written DDP, and memory with and without shards."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import contenders
from benchmarks.loops import classify, race
from benchmarks.measure import megabytes, quietly, report
from onward import Trainer, TrainingConf, TrainState, setup
from onward.distributed.fsdp import shard


def launch(ranks, function, options, **more):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = ["-m", "benchmarks.ranks", function.__name__, json.dumps(vars(options) | more)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if function is memory_on_a_rank:  # or glibc keeps what was freed, and hides the difference
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    subprocess.run([*torchrun, *arguments], check=True, env=environment)


def mlp(width, depth):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth))
    return nn.Sequential(*blocks, nn.Linear(width, 10))


def examples(width):
    return TensorDataset(torch.randn(4096, width), torch.randint(10, (4096,)))


def hand_written_ddp(job):
    job.model = nn.parallel.DistributedDataParallel(job.model, gradient_as_bucket_view=True)
    contenders.floor(job)


def race_on_a_rank(options):
    onward = partial(contenders.onward, grad_agg_freq=dist.get_world_size())
    loops = {"hand-written DDP": hand_written_ddp, "onward": onward}
    loops["onward, rank_invariant"] = partial(onward, rank_invariant=True)
    warnings.filterwarnings("ignore", "The passes change loss_fn.calls")  # the stopwatch's count
    seconds = race(loops, options, model=lambda: mlp(1024, 5), data=examples(1024), steps=50)
    if dist.get_rank() == 0:
        report(seconds, "ms")


def replicas(options):
    launch(2, race_on_a_rank, options)


def memory_on_a_rank(options):
    device, ranks, before = torch.device(options.device), dist.get_world_size(), megabytes()
    model = mlp(2048, 24)
    model = shard(model, device) if options.shard else model.to(device)
    state = TrainState(model, torch.optim.AdamW(model.parameters()))
    conf = TrainingConf(max_steps=3, batch_size=4, grad_agg_freq=ranks, save_network_freq=2)
    conf.device = options.device
    with quietly():
        Trainer(state, classify, examples(2048), conf, run_dir=options.run_dir).fit()
    peaks = [None] * ranks
    peak = (
        torch.cuda.max_memory_allocated() / 1e6
        if device.type == "cuda"
        else megabytes("VmHWM") - before
    )
    dist.all_gather_object(peaks, f"{peak:.0f}")
    if dist.get_rank() == 0:
        kind = "FSDP2" if options.shard else "DDP"
        print(f"{kind:6} on {ranks} ranks: {', '.join(peaks)} MB", flush=True)


def shard_memory(options):
    print("Each rank's peak, for 101M parameters with AdamW and background saves:", flush=True)
    for ranks, sharded in ((2, False), (2, True), (4, True)):
        with tempfile.TemporaryDirectory() as run_dir:
            launch(ranks, memory_on_a_rank, options, shard=sharded, run_dir=run_dir)


if __name__ == "__main__":
    given = SimpleNamespace(**json.loads(sys.argv[2]))
    given.device = str(setup(TrainingConf(device=given.device)))
    globals()[sys.argv[1]](given)
