"""Validation where the ranks have uneven numbers of batches, or none."""

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics as tm
import toy
from torch.distributed.fsdp import fully_shard
from torchmetrics import classification, clustering, retrieval, segmentation, text, wrappers

from onward import Callback, Data, TrainingConf, setup
from onward.callbacks import MetricCallback
from onward.errors import InputError

BATCH = 4


class Ids(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def columns(length):
    draw = torch.Generator().manual_seed(length)
    ids, x = torch.arange(length), torch.rand(length, 3, generator=draw)
    noisy = x + 0.3 * torch.rand(length, 3, generator=draw)
    masks = F.one_hot(torch.randint(3, (2, length, 4, 4), generator=draw), 3).movedim(-1, 2)
    return {
        "values": (x[:, 0],),
        "numbers": (x[:, 0], noisy[:, 0]),
        "rows": (x, noisy),
        "binary": (x[:, 0], ids % 2),
        "classes": (x, ids % 3),
        "labels": (x.argmax(1), ids % 3),
        "queries": (x[:, 0], ids % 2, ids // 3),
        "masks": (*masks,),
        "tokens": (x[:, None], ids[:, None] % 3),
        "words": ([f"a b {i % 3} c" for i in range(length)], [f"a {i} c" for i in range(length)]),
        "tasks": ({"a": x[:, 0], "b": x[:, 1]}, {"a": ids % 2, "b": noisy[:, 1]}),
    }


class Fading(tm.Metric):
    """Depends on the order, so no reduction of its states is right."""

    def __init__(self, reduce):
        super().__init__()
        self.add_state("level", torch.tensor(0.0), dist_reduce_fx=reduce)

    def update(self, values):
        self.level = self.level / 2 + values.sum()

    def compute(self):
        return self.level


class Chunks(tm.Metric):
    def __init__(self, reduce):
        super().__init__()
        self.add_state("chunks", [], dist_reduce_fx=reduce)

    def update(self, values):
        self.chunks.append(values)

    def compute(self):
        return torch.cat(self.chunks).diff().abs().sum()


def accuracy(**options):
    return classification.MulticlassAccuracy(3, **options)


METRICS = {
    "sum": ("values", tm.SumMetric),
    "unsynced": ("values", lambda: tm.SumMetric(sync_on_compute=False)),
    "uncached": ("values", lambda: tm.SumMetric(compute_with_cache=False)),
    "min": ("values", tm.MinMetric),
    "cat": ("values", tm.CatMetric),
    "running": ("values", lambda: tm.RunningMean(window=2)),
    "fading": ("values", lambda: Fading(None)),
    "fading_mean": ("values", lambda: Fading("mean")),
    "fading_custom": ("values", lambda: Fading(lambda states: states.prod(0))),
    "chunks": ("values", lambda: Chunks(None)),
    "chunks_cat": ("values", lambda: Chunks("cat")),
    "pearson": ("numbers", tm.PearsonCorrCoef),
    "concordance": ("numbers", tm.ConcordanceCorrCoef),
    "spearman": ("numbers", tm.SpearmanCorrCoef),
    "kendall": ("numbers", tm.KendallRankCorrCoef),
    "nrmse": ("numbers", lambda: tm.NormalizedRootMeanSquaredError("std")),
    "psnr": ("rows", lambda: tm.image.PeakSignalNoiseRatio(1.0)),
    "r2": ("rows", lambda: tm.R2Score(multioutput="raw_values")),
    "variance": ("rows", lambda: tm.ExplainedVariance("raw_values")),
    "cosine": ("rows", lambda: tm.CosineSimilarity("none")),
    "kl": ("rows", tm.KLDivergence),
    "multioutput": ("rows", lambda: wrappers.MultioutputWrapper(tm.PearsonCorrCoef(), 3)),
    "auroc": ("binary", classification.BinaryAUROC),
    "calibration": ("binary", classification.BinaryCalibrationError),
    "confusion": ("classes", lambda: classification.MulticlassConfusionMatrix(3)),
    "classwise": ("classes", lambda: wrappers.ClasswiseWrapper(accuracy(average=None))),
    "minmax": ("classes", lambda: wrappers.MinMaxMetric(accuracy())),
    "composed": ("classes", lambda: 1 - accuracy() * classification.MulticlassAUROC(3)),
    "composed_sums": ("numbers", lambda: tm.MeanSquaredError() + tm.MeanAbsoluteError()),
    "grouped": (
        "classes",
        lambda: tm.MetricCollection(accuracy(), tm.F1Score("multiclass", num_classes=3)),
    ),
    "mixed": ("numbers", lambda: tm.MetricCollection(tm.MeanSquaredError(), tm.PearsonCorrCoef())),
    "clusters": ("labels", clustering.MutualInfoScore),
    "map": ("queries", retrieval.RetrievalMAP),
    "ndcg": ("queries", retrieval.RetrievalNormalizedDCG),
    "iou": ("masks", lambda: segmentation.MeanIoU(per_class=True)),
    "dice": ("masks", lambda: segmentation.DiceScore(3, average="macro")),
    "perplexity": ("tokens", text.Perplexity),
    "wer": ("words", text.WordErrorRate),
    "edits": ("words", lambda: text.EditDistance(reduction="none")),
    "multitask": (
        "tasks",
        lambda: wrappers.MultitaskWrapper(
            {"a": classification.BinaryAUROC(), "b": tm.MetricCollection(tm.R2Score())}
        ),
    ),
}


def part(column, ids):
    if isinstance(column, dict):
        return {key: value[ids] for key, value in column.items()}
    return column[ids] if torch.is_tensor(column) else [column[index] for index in ids]


def flat(result):
    if isinstance(result, dict):
        return [value for inner in result.values() for value in flat(inner)]
    return result.flatten().tolist()


def scores(make, inputs, data, times=1):
    def loss_fn(model, ids):
        return {"loss": model(0), "outputs": tuple(part(column, ids) for column in inputs)}

    options = {"callbacks": [MetricCallback(make(), "m")]}
    trainer = toy.dial(torch.ones(1), loss_fn, batch_size=BATCH, options=options)
    for _ in range(times):
        metrics = trainer.validate(data)
    return [value for key, value in metrics.items() if key != "validation/loss"]


def plain_loop(make, inputs, length):
    metric = make()
    for ids in torch.arange(length).split(BATCH):
        metric.update(*(part(column, ids) for column in inputs))
    return flat(metric.compute())


@pytest.mark.parametrize(("size", "lengths"), [(2, (4, 19)), (3, (7, 15))])
def test_any_torchmetrics_metric_gives_the_single_process_result(size, lengths):
    cases = {
        f"{name} of {length}": (make, columns(length)[kind], length)
        for name, (kind, make) in METRICS.items()
        for length in lengths
    }

    def main(rank):
        return {name: scores(*case[:2], torch.arange(case[2])) for name, case in cases.items()}

    expected = {name: pytest.approx(plain_loop(*case), rel=1e-4) for name, case in cases.items()}
    assert ranks.results(size, main) == [expected] * size


def test_random_metrics_and_streams_that_leave_a_rank_empty():
    inputs = columns(11)["numbers"]

    def bootstrapped():
        return [
            scores(lambda inner=inner: wrappers.BootStrapper(inner(), 4), inputs, torch.arange(11))
            for inner in (tm.MeanSquaredError, tm.SpearmanCorrCoef)
        ]

    def main(rank):
        own = Data(Ids(11 * rank), per_rank=True)
        return bootstrapped(), [scores(make, inputs, own, times=2) for make in by_both_ways]

    by_both_ways = (tm.R2Score, tm.PearsonCorrCoef)
    for found, streamed in ranks.results(2, main):
        torch.testing.assert_close(found, bootstrapped(), rtol=1e-5, atol=0)
        expected = [plain_loop(make, inputs, 11) for make in by_both_ways]
        torch.testing.assert_close(streamed, expected, rtol=1e-5, atol=0)


def test_subclasses_that_use_the_metric_themselves_and_a_validation_inside_another():
    class Updates(MetricCallback):
        def on_validation_step(self, run, batch, outputs):
            self.metric.update(outputs)

    class Computes(MetricCallback):
        def on_validation_end(self, run, metrics):
            metrics["own"] = self.metric.compute().sum().item()

    def main(rank):
        class Asker(Callback):
            def on_validation_end(self, run, metrics):
                metrics["other"] = trainer.validate(torch.tensor([7.0]))["validation/all"]

        callbacks = [Asker(), MetricCallback(tm.CatMetric(), "all"), Computes(tm.CatMetric(), "")]
        callbacks += [Updates(tm.SumMetric(), "sum"), Updates(tm.CatMetric(), "cat")]
        loss_fn = lambda model, x: {"loss": model(0), "outputs": x}  # noqa: E731
        trainer = toy.dial(torch.ones(1), loss_fn, batch_size=1, options={"callbacks": callbacks})
        found = trainer.validate(torch.tensor([1.0, 2, 4]))
        joined = [[found[f"validation/{name}_{i}"] for i in range(3)] for name in ("all", "cat")]
        return found["other"], found["own"], found["validation/sum"], joined[0], sum(joined[1])

    assert ranks.results(2, main) == [(7, 7, 7, [1, 2, 4], 7)] * 2


def gathering(model, x):
    """Its loss is its own examples' mean, and its outputs are what all ranks had."""
    everyone = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, x)
    return {"loss": x.double().mean(), "outputs": torch.cat(everyone)}


@pytest.mark.parametrize("size", [2, 3])
def test_a_loss_that_communicates_gets_partners_which_no_result_counts(size):
    def main(rank):
        counted = tm.SumMetric()
        options = {"callbacks": [MetricCallback(counted, "n", select=lambda _: torch.ones(()))]}
        trainer = toy.dial(torch.ones(1), gathering, batch_size=BATCH, options=options)
        found = []
        for length in (3, 4, 4 * size + 3, 8 * size - 4):
            for data in (torch.arange(length), Data(Ids(length), per_rank=False)):
                metrics = trainer.validate(data)
                assert metrics["validation/loss"] == (length - 1) / 2
                assert metrics["validation/n"] == len(trainer.predict(data)) == -(-length // BATCH)
            found = trainer.predict(torch.arange(4 * size + 4))[-1].tolist()
        return found

    # The partners bring examples from the start, not copies of the last batch.
    last = [*range(4 * size, 4 * size + 4), *range(4, 4 * size)]
    assert ranks.results(size, main) == [last] * size


def test_a_fit_validates_with_a_loss_that_communicates_on_replicas_and_shards():
    def loss_fn(model, x):
        return {"loss": gathering(model, x)["loss"] + 0 * model(x[:, None]).sum()}

    def main(rank):
        setup(TrainingConf(device="cpu"))
        settings = {"batch_size": 4, "grad_agg_freq": 2, "max_steps": 2, "rec_validation_freq": 1}
        options = {"validation": torch.arange(12.0), "callbacks": [Counter()]}
        return [
            toy.dial(torch.ones(8), loss_fn, model=model, options=options, **settings)
            .fit()
            .metrics["validation/loss"]
            for model in (torch.nn.Linear(1, 2), fully_shard(torch.nn.Linear(1, 2)))
        ], options["callbacks"][0].batches

    class Counter(Callback):
        batches = 0

        def on_validation_step(self, run, batch, outputs):
            self.batches += 1

    assert ranks.results(2, main) == [([5.5, 5.5], 8), ([5.5, 5.5], 4)]


def test_a_hook_that_communicates_for_each_batch_fails_and_does_not_hang():
    class Talker(Callback):
        def on_validation_step(self, run, batch, outputs):
            dist.all_reduce(torch.ones(1))

    def main(rank):
        trainer = toy.dial(torch.ones(1), batch_size=BATCH, options={"callbacks": [Talker()]})
        assert trainer.validate(torch.ones(8)) == {"validation/loss": 0}
        trainer.validate(torch.ones(12))

    first, second = ranks.outcomes(2, main, timeout=60)
    assert isinstance(first, RuntimeError)
    assert isinstance(second, InputError) and "on_validation_end instead" in str(second)
