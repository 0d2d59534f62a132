"""Named validation sets, each against a run that has it alone."""

import json

import forked
import interruptions
import pytest
import ranks
import support
import toy
from yaml_job import job  # noqa: F401

from onward import Callback, Data
from onward.callbacks import MetricCallback
from onward.errors import InputError
from onward.metrics import MeanAbsoluteError


def sets():
    return {"web": toy.Noisy(7), "code": Data(toy.Stream(5, first=30), batch_size=3)}


class Counts(Callback):
    """Knows nothing of sets."""

    def on_validation_start(self, run):
        self.examples = 0

    def on_validation_step(self, run, batch, outputs):
        self.examples += run.examples

    def on_validation_end(self, run, metrics):
        metrics["validation/examples"] = self.examples


def validation_in(run_dir, prefix):
    return [
        {key.removeprefix(prefix): value for key, value in line.items() if key.startswith(prefix)}
        for line in support.read_log(run_dir)
    ]


def test_each_set_has_the_figures_and_the_best_values_that_it_has_alone(tmp_path):
    best = {"best_metric": "validation/code/mae", "best_mode": "max"}
    trainer = toy.job(tmp_path / "both", validation=sets(), callbacks=[Counts()], **best)
    result = trainer.fit()
    for name, data in sets().items():
        toy.job(tmp_path / name, validation=data, callbacks=[Counts()]).fit()
        own = validation_in(tmp_path / "both", f"validation/{name}/")
        assert own == validation_in(tmp_path / name, "validation/")
        assert {"loss", "mae", "best_mae", "examples"} <= own[-1].keys()
    assert result.best == max(line["mae"] for line in own if line)
    assert trainer.validate().items() <= result.metrics.items()
    assert "validation/other/loss" in trainer.validate({"other": toy.Noisy(3)})


def test_a_metric_may_belong_to_one_set():
    def job_for(name):
        metric = MetricCallback(MeanAbsoluteError(), "own", validation_set=name)
        return toy.job(validation=sets(), callbacks=[metric], max_steps=1)

    keys = [key for key in job_for("code").fit().metrics if key.endswith("own")]
    assert keys == ["validation/code/own", "validation/code/best_own"]
    with pytest.raises(InputError, match="'cod'. Did you mean 'code'"):
        job_for("cod")


def test_a_signal_in_the_second_set_loses_nothing(tmp_path):
    class Terminate(Callback):
        def on_validation_start(self, run):
            if (run.step, run.validation_set) == (10, "code"):
                interruptions.terminate(run)

    toy.job(tmp_path / "straight", validation=sets()).fit()
    with pytest.raises(SystemExit):
        toy.job(tmp_path / "resumed", validation=sets(), callbacks=[Terminate()]).fit()
    toy.job(tmp_path / "resumed", validation=sets()).fit()
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_two_ranks_give_one_processs_scores():
    def scores(rank=0):
        return toy.job(validation={"a": toy.Noisy(7), "b": toy.Noisy(1)}).validate()

    assert ranks.results(2, scores) == [pytest.approx(scores())] * 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "need names"),
        ({1: [1]}, "need names"),
        ({"a/b": [1]}, "slash"),
        ({"a": []}, "'a'.*empty"),
    ],
)
def test_bad_sets_are_named(given, message):
    with pytest.raises(InputError, match=message):
        toy.job(validation=given)


def test_yaml_names_them_too(job):  # noqa: F811
    named = "{a: {_target_: mine.points, count: 9}, b: {_target_: mine.points, count: 5, seed: 1}}"
    job.write_text(f"{job.read_text()}validation: {named}\n")
    forked.onward("train", job, "run_dir=run")
    printed = forked.onward("evaluate", "run", "--json").splitlines()[-1]
    logged, scores = support.read_log("run")[-1], json.loads(printed)
    assert all(scores[key] == logged[key] for key in ("validation/a/loss", "validation/b/loss"))
