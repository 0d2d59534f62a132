import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from onward.loggers import TensorBoardLogger


def test_a_tensorboard_that_stays_open_drops_the_steps_that_were_lost(tmp_path, train, crash):
    crash(tmp_path, [TensorBoardLogger()], 18)
    viewer = plugin_event_accumulator.EventAccumulator(
        str(tmp_path / "tensorboard"), size_guidance={"tensors": 0}
    )
    assert [event.step for event in viewer.Reload().Tensors("train/loss")] == list(range(1, 19))
    train(tmp_path, [TensorBoardLogger()], max_steps=15)
    assert [event.step for event in viewer.Reload().Tensors("train/loss")] == list(range(1, 16))
    assert [event.step for event in viewer.Tensors("validation/loss")] == [4, 8, 12, 15]


@pytest.mark.parametrize("tail", [b"", b"\0" * 99, b"\xff" * 99])
@pytest.mark.parametrize("kept", [0, 5, 301])
def test_what_a_power_cut_took_is_filled_in(kept, tail, tmp_path, train, crash):
    crash(tmp_path, [TensorBoardLogger()], 14)
    [file] = (tmp_path / "tensorboard").iterdir()
    file.write_bytes(file.read_bytes()[:kept] + tail)
    train(tmp_path, [TensorBoardLogger()])
    viewer = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in viewer.Scalars("train/loss")] == list(range(1, 21))


def test_another_runs_files_are_left_alone(tmp_path, train):
    train(tmp_path / "first", [TensorBoardLogger(tmp_path / "board")])
    [file] = (tmp_path / "board").iterdir()
    before = file.read_bytes()
    train(tmp_path / "second", [TensorBoardLogger(tmp_path / "board")])
    assert file.read_bytes() == before
    assert len([*(tmp_path / "board").iterdir()]) == 2
