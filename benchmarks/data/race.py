"""The three measurements, each beside its target."""

import gc
import os
import resource
import shutil
import signal
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median

import torch

from benchmarks.data import loaders
from benchmarks.data.corpora import write_documents, write_sources
from benchmarks.data.loaders import BATCH, LENGTH
from benchmarks.measure import alternate, in_fresh_process, megabytes, quietly
from onward.data import Documents, Packed

FAR_STEP = 10**7
TIME_LIMIT = 2  # seconds for a first batch
SLOW_ROUNDS = 3  # The most rounds of what takes seconds, as a fresh process does.
TURN = 0.05  # seconds. Short turns meet the same state of a shared machine.
TRAINER_STEPS, WARMUP_STEPS = 400, 100


def data(options):
    # The peers keep a file descriptor for each shard.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    torch.set_num_threads(1)
    for measurement in (far_batch, throughput, scaling):
        with tempfile.TemporaryDirectory() as folder:
            measurement(folder, options.rounds)
        print(f"Load average: {os.getloadavg()[0]:.2f} on {os.cpu_count()} cores\n", flush=True)


def verdict(target, is_met):
    return f"{target}: {'met' if is_met else 'MISSED'}"


def show(name, figures, *verdicts):
    print(f"  {name:28} {figures}  {'; '.join(verdicts)}".rstrip(), flush=True)


def far_batch(folder, rounds):
    small = write_sources(folder, sources=2, shards=2, tokens=2**18)
    for shards, ending in ((100, ".bin"), (1000, ".bin"), (1000, ".npy")):
        print(f"The first batch at step 10^7: 100 sources, 10^12 tokens, {shards:,} {ending} files")
        sources = write_sources(
            folder, sources=100, shards=shards, tokens=10**12, sparse=True, ending=ending
        )
        # The peers' wrappers read only raw files.
        peers = loaders.installed_peers() if ending == ".bin" else {}
        results = defaultdict(list)
        for _ in range(min(rounds, SLOW_ROUNDS)):
            runs = [(some, saved_run(folder, some)) for some in (small, sources)]
            results["Onward"].append(in_fresh_process(resume_far, *runs))
            for name, loader in peers.items():
                if all(seconds < TIME_LIMIT for seconds, _ in results[name]):
                    results[name].append(in_fresh_process(seek_far, loader, small, sources))
        for name, pairs in results.items():
            seconds, memory = map(median, zip(*pairs, strict=True))
            figures = f"{seconds * 1e3:8.1f} ms {memory:7.1f} MB"
            if name == "Onward":
                verdicts = verdict("0.2 s", seconds < 0.2), verdict("100 MB", memory < 100)
                show(name, figures, *verdicts)
            else:
                show(name, figures, "stopped without a batch" if seconds >= TIME_LIMIT else "")


def saved_run(folder, sources):
    """A run folder whose checkpoint is at the far step."""
    run_dir = tempfile.mkdtemp(dir=folder)
    with quietly():
        mixture = loaders.mixture(sources)
        loaders.train(mixture, ignore, first=FAR_STEP - 1, last=FAR_STEP, run_dir=run_dir)
    return run_dir


def ignore(batch):
    pass


class Meter:
    """The time and the peak memory from its creation until `stop`."""

    def __init__(self):
        gc.collect()  # What the imports left is not the contender's to collect.
        Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far.
        self._memory, self._started = megabytes(), time.perf_counter()

    def stop(self, batch=None):
        self.reading = time.perf_counter() - self._started, megabytes("VmHWM") - self._memory


def resume_far(*runs):
    """The last run counts. Those before it load whatever is imported late."""
    for sources, run_dir in runs:
        meter = Meter()
        with quietly():
            loaders.train(loaders.mixture(sources), meter.stop, last=FAR_STEP + 1, run_dir=run_dir)
    return meter.reading


def seek_far(loader, small, sources):
    def give_up(*_):
        meter.stop()
        raise TimeoutError

    next(loader(small))  # loads whatever is imported late
    signal.signal(signal.SIGALRM, give_up)
    meter = Meter()
    signal.alarm(TIME_LIMIT)
    with suppress(TimeoutError):
        meter.stop(next(loader(sources, FAR_STEP)))
    signal.alarm(0)
    return meter.reading


def throughput(folder, rounds):
    for sources, shards in ((3, 3), (100, 100), (100, 1000)):
        print(f"Batches of {BATCH} × {LENGTH:,}: {sources} sources, {shards:,} files, 2^27 tokens")
        written = write_sources(folder, sources=sources, shards=shards, tokens=2**27)
        gc.collect()  # Onward maps only so many files, so those of the last case must be closed.
        show_throughput(seconds_per_batch(written, rounds))
        shutil.rmtree(written[0].folder.parent)


def seconds_per_batch(sources, rounds):
    iterators = {
        "np.memmap slices": loaders.bare_slices(sources),
        "the same as plain arrays": loaders.bare_slices(sources, plain=True),
    }
    for name, loader in loaders.installed_peers().items():
        if loader is not loaders.datasets_stream:  # The index is the quicker way, once it is built.
            iterators[name] = loader(sources)
    turns = {name: partial(turn_of_iterator, batches) for name, batches in iterators.items()}
    starts = count(0, TRAINER_STEPS)
    turns["Onward with its Trainer"] = partial(turn_of_trainer, loaders.mixture(sources), starts)
    # Gathering 32 numbers is the least that a Trainer can load.
    turns["the Trainer alone"] = partial(turn_of_trainer, torch.zeros(2**15), starts)
    return alternate(turns, rounds)


def turn_of_iterator(batches):
    started, taken = time.process_time(), 0
    while (spent := time.process_time() - started) < TURN:
        taken += sum(1 for _ in islice(batches, 10))
    return spent / taken


def turn_of_trainer(dataset, starts):
    marks = []

    def mark(batch):
        marks.append(time.process_time())

    first = next(starts)
    loaders.train(dataset, mark, first=first, last=first + TRAINER_STEPS)
    timed = marks[WARMUP_STEPS:]
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def show_throughput(seconds):
    def speed(name, other):
        return median(b / a for a, b in zip(seconds[name], seconds[other], strict=True))

    whole, idle = seconds["Onward with its Trainer"], seconds["the Trainer alone"]
    seconds["Onward less its Trainer"] = [a - b for a, b in zip(whole, idle, strict=True)]
    show("the Trainer alone", f"{median(seconds.pop('the Trainer alone')) * 1e6:7.0f} µs")
    for name in seconds:
        each, share = median(seconds[name]), speed(name, "np.memmap slices")
        figures = f"{each * 1e6:7.0f} µs {BATCH * LENGTH / each / 1e6:5.0f}M tokens/s {share:5.2f}×"
        verdicts = []
        if name.startswith("Onward"):
            verdicts.append(verdict("0.25×", share >= 0.25))
            for peer in filter(seconds.__contains__, loaders.installed_peers()):
                lead = speed(name, peer)
                verdicts.append(verdict(f"ahead of {peer} ({lead:.2f}×)", lead > 1))
        show(name, figures, *verdicts)


def scaling(folder, rounds):
    rounds = min(rounds, SLOW_ROUNDS)
    starters = {"Onward": lambda sources: loaders.train(loaders.mixture(sources), ignore)}
    for name, loader in loaders.installed_peers().items():
        if loader is not loaders.datasets_indexed:  # Its index grows with the tokens too.
            starters[name] = lambda sources, loader=loader: next(loader(sources))

    def files(sources, shards):
        tokens = shards * 2**28
        return write_sources(folder, sources=sources, shards=shards, tokens=tokens, sparse=True)

    print("CPU time from the files to the first batch, for ten times as many")
    compare("100 and 1,000 sources", starters, files(100, 100), files(1000, 1000), rounds)
    compare("500 and 5,000 shards", starters, files(2, 500), files(2, 5000), rounds)
    packer = {"Onward": lambda path: loaders.train(Packed(Documents(path), LENGTH), ignore)}
    few, many = write_documents(folder, 10**5), write_documents(folder, 10**6)
    compare("10^5 and 10^6 documents, packed", packer, few, many, rounds)


def compare(title, starters, few, many, rounds):
    def cpu_time(start, files):
        gc.collect()  # or a full pass, which torch makes long, would fall on one size by chance
        started = time.process_time()
        start(files)
        return time.process_time() - started

    print(f" {title}")
    turns = {
        (name, size): partial(cpu_time, start, files)
        for name, start in starters.items()
        for size, files in (("few", few), ("many", many))
    }
    seconds = alternate(turns, rounds)
    for name in starters:
        less, more = seconds[name, "few"], seconds[name, "many"]
        growth = median(b / a for a, b in zip(less, more, strict=True))
        figures = f"{median(less) * 1e3:7.1f} ms {median(more) * 1e3:7.1f} ms {growth:5.1f}×"
        show(name, figures, verdict("10×", growth <= 10) if name == "Onward" else "")
