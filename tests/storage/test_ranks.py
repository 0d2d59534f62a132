"""Ranks that share nothing but the bucket."""

import os
import signal
import time

import pytest
import ranks
import support
import torch
import toy
from toy import At

from onward import Callback
from onward.distributed.fsdp import shard
from onward.errors import OnwardWarning, StorageError
from onward.status import read_status
from onward.weights import load_weights


class OwnNotes(Callback):
    def on_fit_end(self, run):
        (run.run_dir / "results").mkdir(exist_ok=True)
        with (run.run_dir / "results" / f"rank-{run.rank}.txt").open("a") as file:
            file.write(f"ended at {run.step}\n")


def on_machines(size, tmp_path, function, collect=ranks.results):
    def main(rank):
        os.environ["ONWARD_CACHE"] = str(tmp_path / "cache" / f"{rank}-{os.getpid()}")
        return function(rank)

    return collect(size, main)


def sharded():
    return shard(toy.net(), torch.device("cpu"))


@pytest.mark.parametrize("model", [toy.net, sharded])
def test_two_ranks_resume_on_empty_machines(store, tmp_path, model):
    class TakesTheFirst(Callback):
        def on_fit_end(self, run):
            load_weights(copy := toy.net(), run.run_dir / "checkpoints" / "step-000000016")
            self.weights = copy.state_dict()

    def fit(run_dir, *callbacks, **options):
        reads = TakesTheFirst()
        options |= {"keep_every": 8, "keep_checkpoints": 1, "save_network_freq": 1}
        toy.job(run_dir, model=model, callbacks=[reads, *callbacks], **options).fit()
        return {name: weight.tolist() for name, weight in reads.weights.items()}

    def interrupted(rank):
        signals = At(9, lambda _: rank and os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit, match="143"):
            fit(store.url(), signals)

    expected = ranks.results(2, lambda rank: fit(tmp_path / "local"))
    on_machines(2, tmp_path, interrupted)
    assert store.steps() == [8, 9]
    store.requests.clear()
    assert on_machines(2, tmp_path, lambda rank: fit(store.url())) == expected
    support.assert_same_run(store.copy_to(tmp_path / "copy"), tmp_path / "local")
    assert store.steps() == [8, 16, 18] and not store.leftovers()
    file = "00001.safetensors" if model is sharded else "00001.json"
    own = [it for it in store.requests if "09/" in it.path and file in it.path]
    assert len(own) == 1


def test_each_rank_keeps_its_own_results_and_the_number_may_change(store, tmp_path):
    def fit(steps, run_dir=None):
        options = {"max_steps": steps, "cosine": False, "callbacks": [OwnNotes()]}
        return lambda rank: toy.job(run_dir or store.url(), **options).fit().step

    ranks.results(2, fit(2, tmp_path / "local"))
    store.put_folder(tmp_path / "local", "run")
    assert fit(3)(0) == 3
    on_machines(2, tmp_path, fit(4))
    on_machines(2, tmp_path, fit(6))
    assert support.files_in(store.copy_to(tmp_path / "copy") / "results") == {
        "rank-0.txt": b"ended at 2\nended at 3\nended at 4\nended at 6\n",
        "rank-1.txt": b"ended at 2\nended at 4\nended at 6\n",
    }


def test_frozen_shards_damage_and_a_fork(store, tmp_path):
    def fit(run_dir, **options):
        options |= {"optimizer": lambda weights: torch.optim.AdamW([*weights][2:])}
        toy.job(run_dir, model=sharded, save_frozen_once=True, keep_checkpoints=2, **options).fit()

    def resumed(rank):
        with pytest.warns(OnwardWarning, match="damaged") if rank == 0 else torch.enable_grad():
            fit(store.url())
        fit(store.url("child"), fork_from=store.url("run/checkpoints/step-000000015"))

    on_machines(2, tmp_path, lambda rank: (fit(tmp_path / "local"), fit(store.url())))
    (key,) = store.index()["checkpoints/step-000000018/state-00001.safetensors"]
    content = store.get(key)
    store.delete(key)
    on_machines(2, tmp_path, resumed)
    store.put(key, content)
    for run in ("run", "child"):
        copy = store.copy_to(tmp_path / run, run)
        support.assert_same_run(copy, tmp_path / "local")
        assert support.files_in(copy / "frozen") == support.files_in(tmp_path / "local/frozen")


def test_every_rank_of_a_fork_has_the_best_checkpoint_of_its_parent(store, tmp_path):
    class TakesTheBest(Callback):
        def on_fit_end(self, run):
            self.iterations = load_weights(toy.net(), run.run_dir, "best").iterations

    def fork(rank):
        toy.job(store.url(), fork_from=parent, callbacks=[best := TakesTheBest()], **options).fit()
        return best.iterations

    options, parent = {"best_metric": "train/loss", "best_mode": "max"}, tmp_path / "parent"
    best_step = toy.job(parent, **options).fit().best_step
    assert best_step < 18 and on_machines(2, tmp_path, fork) == [best_step] * 2


def test_when_one_rank_cannot_upload_all_end_and_nothing_is_committed(store, tmp_path):
    store.fault = lambda request: 403 if "state-00001" in request.path else None
    endless = lambda rank: toy.job(store.url(), max_steps=10**6).fit()  # noqa: E731
    errors = on_machines(2, tmp_path, endless, ranks.outcomes)
    assert all(isinstance(error, StorageError) for error in errors)
    assert store.steps() == [] and store.head()["holder"] is None


def test_an_outage_may_outlast_the_timeout_of_collectives(store, tmp_path):
    def slow(request):
        time.sleep(4 * ("state-00001.json" in request.path))

    def fit(rank):
        return toy.job(store.url(), max_steps=2, collective_timeout_minutes=0.05).fit().step

    store.fault = slow
    assert on_machines(2, tmp_path, fit) == [2, 2]


def test_a_stalled_job_leaves_every_ranks_stacks_in_the_bucket(store, tmp_path):
    def stuck(run):
        time.sleep(600 * run.rank)

    def fit(rank):
        toy.job(store.url(), callbacks=[At(7, stuck)], hang_timeout_minutes=0.1).fit()

    assert on_machines(2, tmp_path, fit, ranks.outcomes) == [None, None]
    status = read_status(store.url())
    assert status.headline().startswith("stalled at step 7 of 18 (rank 1 in stuck (test_ranks.py")
    assert status.checkpoints == [5] and store.head()["holder"] is None
