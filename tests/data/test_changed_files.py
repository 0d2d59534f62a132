"""A run knows its token files, however the dataset wraps them."""

import shutil

import numpy as np
import pytest
import toy
from torch.utils.data import ConcatDataset, DataLoader, Subset

from onward import Data
from onward.data import Documents, Mixture, Packed, Tokens
from onward.errors import CheckpointError


class Shifted:
    def __init__(self, folder):
        self.windows = Tokens(folder, 9)

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        return self.windows[index][1:]


DATA = {
    "bare": lambda folder: Tokens(folder, 8),
    "mixture": lambda folder: Mixture({"outer": Mixture({"web": Tokens(folder, 8)})}),
    "torch's wrappers": lambda folder: Subset(ConcatDataset([Tokens(folder, 8)]), range(9)),
    "own wrapper": Shifted,
    "batch sampler": lambda folder: DataLoader(Tokens(folder, 8), batch_sampler=[[0, 1]]),
    "packed": lambda folder: Data(
        Packed(Documents(folder, end_token=7), 8), transform=lambda row: row["input_ids"]
    ),
}


def fit(kind, folder, last, **options):
    data = DATA[kind](folder)
    return toy.dial(data, lambda model, x: model(x.float()), max_steps=last, options=options).fit()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "tokens").mkdir()
    for name in "abc":
        (np.arange(100, dtype=np.uint16) % 9 + 1).tofile(folder / f"{name}.bin")
    return folder


def edit(path):
    tokens = np.fromfile(path, np.uint16)
    tokens[50] = 99
    tokens.tofile(path)


FAULTS = {
    "edited": (edit, "changed"),
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:-2]), "changed"),
    "removed": (lambda path: path.unlink(), "missing"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", DATA)
def test_a_resume_names_the_file(tmp_path, folder, kind, fault):
    fit(kind, folder, 1, run_dir=tmp_path / "run")
    spoil, fate = FAULTS[fault]
    spoil(folder / "b.bin")
    with pytest.raises(CheckpointError, match=f"token file b.bin (of .*'outer/web' )?is {fate}"):
        fit(kind, folder, 2, run_dir=tmp_path / "run")
    assert fit(kind, folder, 2, fork_from=tmp_path / "run").step == 2


@pytest.mark.parametrize("kind", DATA)
def test_the_files_may_move(tmp_path, folder, kind):
    fit(kind, folder, 1, run_dir=tmp_path / "run")
    moved = shutil.copytree(folder, tmp_path / "elsewhere", copy_function=shutil.copy)
    assert fit(kind, moved, 2, run_dir=tmp_path / "run").step == 2
