"""Comparing runs with rank_invariant between numbers of ranks, byte for byte."""

import warnings
from hashlib import sha256

import ranks
import support
import torch

from onward.distributed import is_sharded
from onward.torchutil.tree import leaves


def bits_of(trainer):
    """Everything that training has changed. By its bytes, so that -0.0 isn't 0.0."""
    state, found = trainer.state, {}
    optimizers = [item.state_dict()["state"] for _, item in leaves(state.optimizer)]
    average = state.average and state.average.state_dict()
    for path, leaf in leaves([state.model.state_dict(), optimizers, average]):
        if torch.is_tensor(leaf) and "hours" not in path:
            whole = leaf.full_tensor() if is_sharded(leaf) else leaf
            found[path] = sha256(whole.flatten().contiguous().view(torch.uint8).numpy()).digest()
    return found


def finish(make, run_dir):
    """Its bits and its log. A warning, such as that of a resume that differs, is an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="onward")
        trainer = make(run_dir)
        trainer.fit()
    return bits_of(trainer), repr(support.untimed_log(run_dir))


def run_all(jobs, folder, sizes):
    """By the job's name, the outcome on each rank of each number of ranks."""
    outcomes = {name: {} for name in jobs}
    for size in sizes:

        def main(rank, size=size):
            torch.set_num_threads(2 if size == 1 else 1)  # as without torchrun, and with it
            return {name: finish(make, folder / f"{name} {size}") for name, make in jobs.items()}

        for rank, found in enumerate(ranks.results(size, main)):
            for name, outcome in found.items():
                outcomes[name][size, rank] = outcome
    return outcomes


def assert_all_equal(outcomes):
    (bits, log), *_ = outcomes.values()
    assert bits and "train/" in log
    for where, (their_bits, their_log) in outcomes.items():
        assert their_log == log, where
        assert their_bits.keys() == bits.keys(), where
        assert [name for name in bits if their_bits[name] != bits[name]] == [], where
