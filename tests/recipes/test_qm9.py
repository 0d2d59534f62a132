"""The qm9 recipe: its symmetries, its units, and its runs."""

import shutil

import numpy as np
import pytest
import support
import torch
from scipy.spatial.transform import Rotation

from onward.errors import OnwardWarning
from onward.recipes.qm9.model import EquivariantAttention
from onward.recipes.qm9.muon import Muon
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

EV = 27.211386246
SMALL = ["model.width=16", "model.vectors=8", "model.heads=2", "model.layers=2"]
SMALL += ["schedule.warmup_steps=2", "training.batch_size=8", "training.max_steps=12"]
SMALL += [f"training.{key}_freq=4" for key in ("rec_results", "summary", "save_network")]


def write_clouds(path, size):
    """Clouds of atoms. Their "homo" is a function of shape, and "U0" mostly of the elements."""
    random = np.random.default_rng(0)
    counts = random.integers(1, 8, size)
    z = [random.choice([1, 6, 7, 8, 9], count) for count in counts]
    positions = [random.normal(size=(count, 3)) for count in counts]
    spread = np.array([cloud.std(0).mean() for cloud in positions])
    energy = np.array([-(atoms**2).sum() for atoms in z]) + spread / 100
    np.savez(
        path,
        index=np.arange(size, 0, -1),
        num_atoms=counts,
        z=np.concatenate(z),
        pos=np.concatenate(positions),
        y=np.stack([spread / 10 - 0.3, energy], 1),
        target_names=["homo", "U0"],
    )
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_clouds(tmp_path_factory.mktemp("qm9") / "clouds.npz", 60)


def train(data, run_dir, *overrides):
    config = compose("qm9", [f"data.path={data}", f"run_dir={run_dir}", *SMALL, *overrides])
    job = build_job(config)
    return job.state.model, make_trainer(job, config).fit()


@pytest.fixture(scope="module")
def straight(data):
    return data.parent / "straight", *train(data, data.parent / "straight")


@pytest.fixture
def molecule():
    torch.manual_seed(0)
    model = EquivariantAttention(32, 16, 4, 3, 16, 5.0).double().requires_grad_(False)
    return model, torch.tensor([[6, 1, 8, 7, 1, 9, 6]]), 1.5 * torch.randn(1, 7, 3).double()


@pytest.mark.parametrize("seed", range(5))
def test_rotating_moving_and_reordering_change_nothing(molecule, seed):
    model, z, positions = molecule
    random = np.random.default_rng(seed)
    rotation = torch.tensor(Rotation.from_quat(random.normal(size=4)).as_matrix())
    order, shift = random.permutation(7), torch.tensor(20 * random.normal(size=3))
    moved = model(z[:, order], positions[:, order] @ rotation + shift)
    torch.testing.assert_close(moved, model(z, positions), rtol=0, atol=1e-11)
    assert (model(z, positions * torch.tensor([1, 1, 1.2])) - moved).abs() > 1e-5


def test_the_vectors_turn_with_the_molecule(molecule):
    model, z, positions = molecule
    vectors = []
    model.blocks[-1].register_forward_hook(lambda _, __, output: vectors.append(output[1].mT))
    rotation = torch.tensor(Rotation.from_rotvec([1, 2, 3]).as_matrix())
    model(z, positions), model(z, positions @ rotation + 3)
    assert vectors[0].abs().mean() > 1e-3
    torch.testing.assert_close(vectors[1], vectors[0] @ rotation, rtol=0, atol=1e-11)


def test_padding_and_other_molecules_change_nothing(molecule):
    model, z, positions = molecule
    batch = model(torch.cat([z, z * (torch.arange(7) < 4)]), positions.expand(2, -1, -1))
    alone = torch.cat([model(z, positions), model(z[:, :4], positions[:, :4])])
    torch.testing.assert_close(batch, alone, rtol=0, atol=1e-11)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_agrees_with_torchs_up_to_its_bfloat16(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    reference = torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **options)
    optimizer = Muon([ours], **options)
    for _ in range(5):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        optimizer.step(), reference.step()
    assert ours.std() > 0.05
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.005)


def test_the_error_is_in_ev_and_the_scale_is_the_training_splits(data, straight):
    _, model, result = straight
    arrays = np.load(data)
    ends, targets = arrays["num_atoms"].cumsum()[:-1], arrays["y"][:, 0] * EV
    z, positions = np.split(arrays["z"], ends), np.split(np.float32(arrays["pos"]), ends)
    with torch.no_grad():
        pairs = zip(z[50:], positions[50:], strict=True)
        predictions = [model(torch.tensor(a[None]), torch.tensor(b[None])).item() for a, b in pairs]
    mae = np.abs(predictions - targets[50:]).mean()
    assert result.metrics["validation/mae"] == pytest.approx(mae, rel=1e-5)
    scores = [line["validation/mae"] for line in support.read_log(straight[0])]
    assert result.metrics["validation/best_mae"] == result.best == min(scores)
    assert result.metrics["performance/train/examples_per_s"] > 0

    counts = np.array([[*((atoms == e).sum() for e in (1, 6, 7, 8, 9)), 1] for atoms in z[:50]])
    left = targets[:50] - counts @ np.linalg.pinv(counts) @ targets[:50]
    assert model.scale.item() == pytest.approx(left.std())


def test_it_learns(tmp_path):
    data = write_clouds(tmp_path / "clouds.npz", 600)
    longer = ["training.max_steps=150", "training.rec_results_freq=150", "optimizer.lr=0.03"]
    _, result = train(data, "null", *longer, "training.summary_freq=30", "training.batch_size=16")
    targets = np.load(data)["y"][:, 0] * EV
    assert result.metrics["train/loss"] < 0.4  # of a standard deviation
    assert result.best < 0.75 * np.abs(targets[500:] - targets[:500].mean()).mean()


def test_fine_tuning_on_a_total_energy_standardises_anew(data, straight):
    _, result = train(data, "null", "data.target=U0", f"init_from={straight[0]}")
    assert result.best < 1 < 1000 < np.load(data)["y"][:, 1].std() * EV


def test_a_resumed_run_equals_a_straight_one(data, straight, tmp_path):
    resumed = shutil.copytree(straight[0], tmp_path / "run")
    for step in (8, 12):
        shutil.rmtree(support.checkpoint_path(resumed, step))
    with pytest.warns(OnwardWarning, match="saved at step 12, but that checkpoint is gone"):
        train(data, resumed)
    support.assert_same_run(resumed, straight[0])


def test_two_ranks_agree_with_one(data, straight, tmp_path):
    support.onward("train", "qm9", f"data.path={data}", f"run_dir={tmp_path}", *SMALL, "--ranks", 2)
    mae = support.read_log(tmp_path)[-1]["validation/mae"]
    assert mae == pytest.approx(straight[2].metrics["validation/mae"], rel=1e-2)


def test_the_full_size_config_takes_a_step(data):
    config = compose("qm9_full", [f"data.path={data}", "run_dir=null", "training.max_steps=1"])
    assert config.data.train_size == 100_000
    assert np.isfinite(make_trainer(build_job(config), config).fit().best)
