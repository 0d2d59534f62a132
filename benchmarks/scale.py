"""What a step, a log line, a save and a resume cost as the ranks grow in number.

These are counts, not times, so many ranks on a few cores give the same as a cluster.
"""

import functools
import inspect
import os
import socket
import statistics
import struct
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import safetensors
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.loops import classify
from benchmarks.measure import quietly
from onward import Callback, Trainer, TrainingConf, TrainState, setup
from onward.distributed import World
from onward.distributed.fsdp import shard
from onward.distributed.tree import Exchange

LAYOUTS = ("replicas", "FSDP2", "rank_invariant")
WIDTH, STEPS, LOGGED, SAVED = 64, 14, 8, 11
NEVER = 10**6


class Meter:
    """Running totals for this process. It patches what it watches, so make only one."""

    def __init__(self, folder):
        self._folder, self._totals, self._depth = str(folder), Counter(), 0
        sys.addaudithook(self._audit)
        for name, method in vars(World).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(World, name, self._as_one_collective(method))
        Exchange._swap = self._as_one_collective(Exchange._swap)
        real = safetensors.safe_open  # It opens files without telling Python.

        def safe_open(path, **options):
            self._audit("open", (path, None, os.O_RDONLY))
            return real(path, **options)

        for name, module in [*sys.modules.items()]:
            if name.startswith("onward.") and vars(module).get("safe_open") is real:
                module.safe_open = safe_open

    def _as_one_collective(self, method):
        """An exchange of Onward's counts once, however many messages it takes."""

        @functools.wraps(method)
        def counted(*arguments, **options):
            before, self._depth = operations(), self._depth + 1
            try:
                return method(*arguments, **options)
            finally:
                self._depth -= 1
                if not self._depth and (made := operations() - before):
                    self._totals["collectives"] += 1 - made

        return counted

    def _audit(self, event, arguments):
        if event != "open" or not (path := str(arguments[0])).startswith(self._folder):
            return
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._totals["written"] += 1
            # Some of the others are also written by the clock, so their count varies.
            self._totals["saved"] += "/checkpoints/" in path
        elif Path(path).is_file():
            self._totals["opened"] += 1
            if path.endswith(".json"):
                self._totals["json"] += Path(path).stat().st_size

    def read(self):
        totals = self._totals.copy()
        totals.update(collectives=operations(), bytes=bytes_through_sockets())
        return totals


def operations():
    groups = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def bytes_through_sockets():
    """Sent and received, as Linux has counted them, and so with gloo's own headers."""
    total = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(descriptor.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                received, sent, sent_again = struct.unpack_from("=128xQ64xQQ", info)
                total += received + sent - sent_again
    return total


def fit(run_dir, layout, steps, after_each_step):
    class Reading(Callback):
        def on_step_end(self, run):
            after_each_step()

    conf = TrainingConf(
        max_steps=steps,
        batch_size=2,
        grad_agg_freq=dist.get_world_size(),
        summary_freq=LOGGED,
        print_stats_freq=NEVER,
        save_network_freq=SAVED,
        save_in_background=False,  # The work is the same, and is then counted at its own step.
        device="cpu",
        rank_invariant=layout == "rank_invariant",
    )
    device = setup(conf)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    model = shard(model, device) if layout == "FSDP2" else model
    state = TrainState(model, torch.optim.AdamW(model.parameters()))
    data = TensorDataset(torch.randn(1024, WIDTH), torch.randint(WIDTH, (1024,)))
    with quietly():
        Trainer(state, classify, data, conf, run_dir=run_dir, callbacks=[Reading()]).fit()


def count_on_a_rank(folder, layouts=LAYOUTS):
    """By layout and event, what this rank has counted."""
    setup(TrainingConf(device="cpu"))
    meter, found = Meter(folder), {}
    for layout in layouts:
        run_dir, readings = Path(folder) / layout, []

        def read(readings=readings):
            readings.append(meter.read())

        fit(run_dir, layout, STEPS, read)
        read()
        fit(run_dir, layout, STEPS + 1, read)
        keys = {key for reading in readings for key in reading}

        def after(step, readings=readings, keys=keys):
            """A step's tasks, and the step that follows them."""
            return {key: readings[step][key] - readings[step - 1][key] for key in keys}

        usual = [after(step) for step in range(3, STEPS) if step not in (LOGGED, SAVED)]
        step = {key: statistics.median_low(counts[key] for counts in usual) for key in keys}
        found[layout, "step"] = Counter(step)
        for event, at in (("log line", LOGGED), ("save", SAVED), ("resume", STEPS + 1)):
            found[layout, event] = Counter({key: n - step[key] for key, n in after(at).items()})
    return found


def figures(by_rank):
    """By layout and event: rank 0's counts, and under "all …" the sums over the ranks."""
    return {
        case: Counter(first)
        + Counter({f"all {key}": sum(rank[case][key] for rank in by_rank) for key in first})
        for case, first in by_rank[0].items()
    }


def _run_a_rank(rank, ranks, folder, layouts, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    everyone = [None] * ranks
    dist.all_gather_object(everyone, count_on_a_rank(f"{folder}/runs", layouts))
    if rank == 0:
        results.put(figures(everyone))
    dist.barrier()


def scale(options):
    import torch._dynamo  # Once, and not again in each rank.
    import torch.distributed.fsdp

    layouts = options.only.split(",") if options.only else LAYOUTS
    results, by_ranks = torch.multiprocessing.get_context("fork").SimpleQueue(), []
    for ranks in (sizes := [*map(int, options.ranks.split(","))]):
        with tempfile.TemporaryDirectory() as folder:
            arguments = (ranks, folder, layouts, results)
            torch.multiprocessing.start_processes(
                _run_a_rank, arguments, ranks, start_method="fork"
            )
        by_ranks.append(results.get())
    rows = {
        "collectives": "collectives",
        "bytes": "bytes through rank 0",
        "all bytes": "bytes through all ranks",
        "written": "files written by rank 0",
        "all written": "files written by all",
        "opened": "files opened by rank 0",
        "all opened": "files opened by all",
        "all json": "bytes of JSON read by all",
    }
    print(f"{'ranks':54}", *(f"{ranks:>11}" for ranks in sizes))
    for case in by_ranks[0]:
        for key, name in rows.items():
            if any(counts := [found[case][key] for found in by_ranks]):
                print(f"{', '.join(case):26}  {name:26}", *(f"{count:>11,}" for count in counts))
