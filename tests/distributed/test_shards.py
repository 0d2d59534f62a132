"""FSDP2 on real processes, against the single process."""

import signal
from functools import partial

import pytest
import ranks
import support
import torch
import toy
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from onward import Data, Trainer, TrainingConf, TrainState, setup
from onward.distributed.fsdp import shard
from onward.errors import InputError
from onward.weights import export, load_weights


def sharded_net():
    model = toy.net(7)  # No number of ranks here divides it, and some get none of the last layer.
    fully_shard(model[0])
    return fully_shard(model)


def job(run_dir, model, until=None, **settings):
    term = toy.At(until, lambda run: signal.raise_signal(signal.SIGTERM))
    settings = {"grad_agg_freq": 6, "grad_clip_max_norm": 0.5, "max_steps": 12} | settings
    try:
        toy.job(run_dir, model=model, data=toy.Noisy(26), callbacks=[term], **settings).fit()
    except SystemExit:
        assert until is not None


def test_from_shards_to_replicas_to_one_process_and_back(tmp_path):
    moved, plain = tmp_path / "moved", partial(toy.net, 7)
    job(tmp_path / "single", plain)
    ranks.results(3, lambda rank: job(moved, sharded_net, until=2))
    ranks.results(2, lambda rank: (job(moved, sharded_net, until=4), job(moved, plain, until=6)))
    job(moved, plain, until=8)
    ranks.results(3, lambda rank: job(moved, sharded_net))

    close = partial(torch.testing.assert_close, rtol=0, atol=1e-5)
    close(support.read_log(moved), support.read_log(tmp_path / "single"))
    for which in ("newest", "average"):
        for name in ("moved", "single"):
            export(tmp_path / name, tmp_path / f"{name}.safetensors", which)
        close(load_file(tmp_path / "moved.safetensors"), load_file(tmp_path / "single.safetensors"))
    rows = [
        len(load_file(file)["model/0.weight"])
        for file in sorted(support.checkpoint_path(moved).glob("*.safetensors"))
    ]
    assert rows == [3, 3, 1], "each rank wrote its own part, and no more"


def test_three_ranks_resume_bit_for_bit(tmp_path):
    def main(rank):
        job(tmp_path / "straight", sharded_net)
        for until in (4, 5, None):
            job(tmp_path / "resumed", sharded_net, until)

    ranks.results(3, main)
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def two_weights():
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    return model


def test_the_norm_and_the_verdicts_cover_all_shards(tmp_path):
    def loss_fn(model, x):
        kept = x != 0
        total = (model(x[:, None]) * torch.tensor([3, 4])).sum()
        return {"loss": total / kept.sum(), "weight": kept.sum()}

    def main(rank):
        setup(TrainingConf(device="cpu"))
        data = Data(torch.tensor([1, 0, 1, torch.nan, 1]), shuffle=False)
        settings = {
            "batch_size": 2,
            "max_epochs": 1,
            "grad_clip_max_norm": 1,
            "on_nonfinite": "skip",
        }
        trainer = toy.dial(data, loss_fn, model=fully_shard(two_weights()), **settings)
        metrics = trainer.fit().metrics
        trainer.state.save_checkpoint(tmp_path / "saved")
        load_weights(again := shard(two_weights(), torch.device("cpu")), tmp_path / "saved")
        weights = again.weight.full_tensor().flatten().tolist()
        return [metrics["train/grad_norm"], metrics["train/skipped_steps"], *weights]

    assert ranks.results(2, main) == [pytest.approx([5, 1, -1.2, -1.6])] * 2


def test_streams_of_uneven_length_keep_the_shards_in_step():
    def main(rank):
        stream = toy.StatefulStream([7, 1][rank], first=10 * rank)
        return toy.job(data=stream, model=sharded_net, max_epochs=2, cosine=False).fit().step

    assert ranks.results(2, main) == [8, 8]


def test_what_cannot_work_with_shards_is_refused_at_the_start():
    def main(rank):
        with pytest.raises(InputError, match="L-BFGS, leave fully_shard out"):
            toy.job(model=sharded_net, optimizer=torch.optim.LBFGS)
        model = toy.net()
        state = TrainState(model, torch.optim.SGD(model.parameters()))
        fully_shard(model)
        with pytest.raises(InputError, match="optimizer after fully_shard"):
            Trainer(state, toy.regression_loss, toy.Noisy(), TrainingConf())
        return True

    assert ranks.results(2, main) == [True, True]
