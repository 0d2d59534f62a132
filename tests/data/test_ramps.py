"""grad_agg_schedule, against a plain loop that cuts each epoch into steps."""

import feeding
import pytest
import support
import torch
import toy
from feeding import Steps, flat, steps
from hypothesis import given
from hypothesis import strategies as st

from onward import Data, TrainingConf
from onward.errors import CheckpointError, InputError

SCHEDULES = st.dictionaries(st.integers(0, 12), st.integers(1, 4), max_size=3)


def plain_loop(length, epochs, size, schedule, drop_last):
    found, ends = [], []
    for _ in range(epochs):
        rest = [*range(length)]
        while True:
            sizes = {0: 1, **schedule}
            wanted = size * sizes[max(step for step in sizes if step <= len(found))]
            if len(rest) < (wanted if drop_last else 1):
                break
            found.append(rest[:wanted])
            del rest[:wanted]
        ends.append(len(found))
    return found, ends


KINDS = {
    "indexed": lambda n, **options: Data(range(n), shuffle=False, **options),
    "stream": lambda n, **options: Data(Numbers(n), **options),
}


class Numbers:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


@pytest.mark.parametrize("kind", KINDS)
@given(length=st.integers(12, 30), size=st.integers(1, 3), schedule=SCHEDULES, drop=st.booleans())
def test_steps_and_epochs_are_those_of_a_plain_loop(kind, length, size, schedule, drop):
    data, watcher = KINDS[kind](length, drop_last=drop), Steps()
    feeding.trainer(data, watcher, max_epochs=3, batch_size=size, grad_agg_schedule=schedule).fit()
    found = [*map(flat, watcher.batches.values())]
    assert (found, watcher.epoch_ends) == plain_loop(length, 3, size, schedule, drop)


def test_the_gradient_is_the_mean_over_the_larger_step():
    data = Data(torch.arange(14.0), shuffle=False)
    trainer = toy.dial(data, max_steps=3, batch_size=2, grad_agg_schedule={1: 3})
    trainer.fit()
    assert trainer.state.model.weight.item() == pytest.approx(-(0.5 + 4.5 + 10.5))


@pytest.mark.filterwarnings("ignore:The stream can't restore")
@pytest.mark.parametrize(
    "make", [toy.Noisy, lambda: toy.StatefulStream(22), lambda: toy.Stream(22)]
)
def test_a_ramp_resumes_exactly(tmp_path, make):
    settings = {"grad_agg_freq": 1, "grad_agg_schedule": {3: 2, 9: 4, 13: 3}}
    toy.job(tmp_path / "straight", data=make(), **settings).fit()
    for step in (7, 12, 17):
        with pytest.raises(toy.Crash):
            toy.job(
                tmp_path / "cut", data=make(), callbacks=[toy.At(step, toy.crash)], **settings
            ).fit()
    toy.job(tmp_path / "cut", data=make(), **settings).fit()
    support.assert_same_run(tmp_path / "cut", tmp_path / "straight")


@pytest.mark.filterwarnings("ignore:The stream can't restore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_with_another_ramp_goes_on_after_the_examples_used(tmp_path, kind):
    def run(name, parent, last, schedule):
        options = {"run_dir": tmp_path / name, "fork_from": parent and tmp_path / parent}
        settings = {"max_steps": last, "batch_size": 2, "grad_agg_schedule": schedule}
        return steps(KINDS[kind](50), options=options, **settings)

    found = (
        run("a", None, 4, {2: 3}) + run("b", "a", 6, {1: 2, 5: 1}) + run("b", "a", 7, {1: 2, 5: 1})
    )
    found += run("c", "b", 9, {8: 4}) + run("c", "b", 12, {8: 4})
    assert [*map(len, found)] == [2, 2, 6, 6, 4, 2, 2, 2, 8, 8, 8, 8]
    assert flat(found) == [*range(50), *range(8)]


def test_a_resume_refuses_another_ramp(tmp_path):
    toy.job(tmp_path, max_steps=2, cosine=False).fit()
    with pytest.raises(CheckpointError, match=r"grad_agg_schedule\) was not set and is now"):
        toy.job(tmp_path, grad_agg_schedule={5: 4}, cosine=False).fit()


def test_a_change_during_the_fit_is_refused():
    change = toy.At(1, lambda run: run.conf.grad_agg_schedule.update({5: 2}))
    with pytest.raises(InputError, match="grad_agg_schedule was changed"):
        toy.job(callbacks=[change]).fit()


@pytest.mark.parametrize("schedule", [[8], {-1: 2}, {5: 0}, {5: 1.5}, {"soon": 2}, {5: 2, "5": 3}])
def test_a_bad_schedule_is_named(schedule):
    with pytest.raises(InputError, match="grad_agg_schedule"):
        TrainingConf(grad_agg_schedule=schedule)


def test_keys_may_be_written_as_json_and_people_write_them():
    conf = TrainingConf(grad_agg_schedule={1e4: 8, "200": 2})
    assert [*conf.grad_agg_schedule.items()] == [(200, 2), (10_000, 8)]
