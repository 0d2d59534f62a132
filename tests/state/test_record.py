import pytest
import support
import torch
import toy
from safetensors import safe_open
from torch import nn

from onward import Data, TrainingStats, TrainState, WeightTrainingStat


class Recorded(WeightTrainingStat):
    def __init__(self):
        super().__init__()
        self.dial = toy.Dial()


def media_loss(model, x):
    return {"loss": next(model.parameters()) * x.mean(), "num_images": len(x), "num_videos": 1}


def counts(stats):
    return stats.video_samples, stats.image_samples, stats.iterations


def test_the_buffers_are_cosmoss():
    model = Recorded()
    model.load_state_dict(
        {
            "dial.weight": torch.zeros(()),
            "accum_video_sample_counter": torch.tensor(1),
            "accum_image_sample_counter": torch.tensor(2**40 + 1),
            "accum_iteration": torch.tensor(3),
            "accum_train_in_hours": torch.tensor(513.5),
        }
    )
    assert model.bfloat16().double().get_training_stats() == TrainingStats(1, 2**40 + 1, 3, 513.5)
    assert [buffer.dtype for buffer in model.buffers()] == [torch.int64] * 3 + [torch.float32]
    with pytest.raises(TypeError, match="abstract"):
        WeightTrainingStat()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_hour_of_short_steps_adds_an_hour(dtype):
    model = Recorded()
    model.accum_train_in_hours.fill_(512)
    state = TrainState(model.to(dtype), torch.optim.SGD(model.parameters()))
    for _ in range(36000):
        state.record.add(seconds=0.1)
    assert model.get_training_stats().training_hours == 513


def test_the_trainer_adds_to_a_record_that_was_loaded_by_hand(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def loss_fn(model, x):
        now[0] += 1800
        return media_loss(model, x)

    model = Recorded()
    trainer = toy.dial(torch.ones(3), loss_fn, model=model, max_steps=2)
    model.accum_iteration.fill_(10), model.accum_train_in_hours.fill_(512)
    trainer.fit()
    assert model.get_training_stats() == TrainingStats(2, 6, 12, 513)


def test_a_skipped_step_is_not_on_record():
    model, data = Recorded(), Data(torch.tensor([1, torch.nan, 1]), shuffle=False)
    toy.dial(data, media_loss, model=model, batch_size=1, max_epochs=1, on_nonfinite="skip").fit()
    assert counts(model.get_training_stats()) == (2, 2, 2)


@pytest.mark.parametrize("kind", [Recorded, toy.Dial, lambda: nn.Sequential(Recorded())])
def test_the_record_adds_up_over_resumes_and_fine_tunes(tmp_path, kind):
    def train(steps, **options):
        trainer = toy.dial(
            torch.ones(3), media_loss, model=kind(), max_steps=steps, options=options
        )
        trainer.fit()
        return trainer.state.record.stats

    train(2, run_dir=tmp_path / "a")
    first = train(5, run_dir=tmp_path / "a")
    tuned = train(4, run_dir=tmp_path / "b", init_from=tmp_path / "a")
    assert (counts(first), counts(tuned)) == ((5, 15, 5), (9, 27, 9))
    assert tuned.training_hours > first.training_hours > 0
    with safe_open(support.checkpoint_path(tmp_path / "b") / "model.safetensors", "pt") as file:
        assert file.metadata()["accum_image_sample_counter"] == "27"
