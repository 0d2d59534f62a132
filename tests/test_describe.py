"""`describe` takes the same sources as the functions that load weights."""

import torch
import toy

from onward.weights import describe, load_weights


def test_the_folder_of_a_runs_checkpoints_stands_for_its_newest(tmp_path):
    toy.dial(torch.ones(4), max_steps=3, options={"run_dir": tmp_path}).fit()
    described = describe(tmp_path / "checkpoints")
    assert described == describe(tmp_path)
    assert described.stats == load_weights(toy.Dial(), tmp_path / "checkpoints")
    assert described.stats.iterations == 3
