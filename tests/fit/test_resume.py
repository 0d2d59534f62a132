"""An interrupted run against the same run, never interrupted."""

import contextlib
import math
import shutil
import signal
import threading
from functools import partial

import pytest
import support
import torch
import toy
from torch import nn
from torch.optim import lr_scheduler

from onward import Callback, StopCriterionConf, Trainer, TrainingConf, TrainState
from onward.callbacks import LRSchedulerCallback
from onward.errors import CheckpointError, InputError, OnwardWarning
from onward.metrics import MeanMetric


def preempt(make, run_dir, step):
    term = toy.At(step, lambda run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as leaving:
        make(run_dir, callbacks=[term]).fit()
    assert leaving.value.code == 143 and support.checkpoint_steps(run_dir)[-1] == step


def die(make, run_dir, step):
    with pytest.raises(toy.Crash):
        make(run_dir, callbacks=[toy.At(step, toy.crash)]).fit()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("reference")
    toy.job(run_dir).fit()
    return run_dir


@pytest.mark.parametrize("interrupt", [preempt, die])
@pytest.mark.parametrize("step", range(1, 19))
def test_stopping_after_any_step(tmp_path, reference, interrupt, step):
    interrupt(toy.job, tmp_path, step)
    toy.job(tmp_path).fit()
    support.assert_same_run(tmp_path, reference)


def test_stopping_after_every_step_leaves_only_what_is_kept(tmp_path, reference):
    make = partial(toy.job, keep_checkpoints=2)
    for step in range(1, 19):
        preempt(make, tmp_path, step)
    assert make(tmp_path).fit() == toy.job().fit()
    support.assert_same_run(tmp_path, reference)
    names = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert names == ["step-000000017", "step-000000018"]


class Counting(Callback):
    def on_step_end(self, run):
        run.state.extras["mean"].update(torch.rand(()))
        run.log(mean=run.state.extras["mean"].compute()["value"])


def with_extras(run_dir, callbacks=()):
    extras = {"mean": MeanMetric(), "teacher": nn.Linear(1, 1, bias=False)}
    nn.init.ones_(extras["teacher"].weight)
    return toy.job(run_dir, extras=extras, callbacks=[Counting(), *callbacks])


def with_plateau(run_dir, callbacks=()):
    make = partial(lr_scheduler.ReduceLROnPlateau, mode="max", patience=1)
    plateau = LRSchedulerCallback(make, metric="validation/mae")
    return toy.job(run_dir, cosine=False, rec_validation_freq=2, callbacks=[plateau, *callbacks])


def in_dtype(dtype):
    def loss_fn(model, batch):
        x, y, ids = batch
        return toy.regression_loss(model, (x.to(dtype), y, ids))

    return {"model": lambda: toy.net().to(dtype), "loss_fn": loss_fn}


def warm_then_steps(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.MultiStepLR(optimizer, [4, 9])]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def channels_last():
    convolution = nn.Conv2d(2, 4, (2, 1)).to(memory_format=torch.channels_last)
    return nn.Sequential(nn.Unflatten(1, (2, 2, 1)), convolution, nn.Flatten(), toy.net())


def with_unfreezing(run_dir, callbacks=()):
    def frozen_body():
        model = toy.net()
        model[0].requires_grad_(False)
        return model

    def head_only(weights):
        return torch.optim.AdamW([weight for weight in weights if weight.requires_grad])

    def unfreeze(run):
        model = run.state.model
        model[0].requires_grad_(True), model[2].eval()
        run.state.optimizer.add_param_group({"params": [*model[0].parameters()], "lr": 0.02})

    options = {"model": frozen_body, "optimizer": head_only, "cosine": False}
    return toy.job(run_dir, callbacks=[toy.At(3, unfreeze), *callbacks], **options)


class OwnSchedule(Callback):
    def on_fit_start(self, run):
        run.state.optimizer.param_groups[0]["lr"] = 0.01 / (1 + run.step)

    on_step_end = on_fit_start


def with_own_schedule(run_dir, callbacks=()):
    return toy.job(run_dir, cosine=False, callbacks=[OwnSchedule(), *callbacks])


def quantized():
    observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver
    fake = torch.ao.quantization.FakeQuantize(observer, 0, 255, ch_axis=1)
    return nn.Sequential(toy.net(4)[:3], NotInValidation(fake), nn.Linear(4, 1))


class NotInValidation(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if self.training else x


KINDS = {
    "unfreezing": with_unfreezing,
    "own_schedule": with_own_schedule,
    "quantized": partial(toy.job, model=quantized),
    "fused": partial(toy.job, model=channels_last, optimizer=partial(torch.optim.Adam, fused=True)),
    "lbfgs": partial(toy.job, optimizer=partial(torch.optim.LBFGS, lr=0.05, max_iter=3)),
    "nadam64": partial(toy.job, optimizer=torch.optim.NAdam, **in_dtype(torch.float64)),
    "bfloat16": partial(toy.job, **in_dtype(torch.bfloat16)),
    "float16": partial(toy.job, amp=True, amp_init_scale=2.0**20, grad_clip_max_norm=1),
    "batchnorm": partial(toy.job, model=lambda: nn.Sequential(nn.BatchNorm1d(4), toy.net())),
    "one_cycle": partial(toy.job, scheduler=lambda o: lr_scheduler.OneCycleLR(o, 0.1, 19)),
    "sequential": partial(toy.job, scheduler=warm_then_steps),
    "lambda": partial(toy.job, scheduler=lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 / (n + 1))),
    "plateau": with_plateau,
    "extras": with_extras,
    "foreground": partial(toy.job, save_in_background=False),
    "epochs": partial(toy.job, max_epochs=3, rec_validation_freq="epoch", summary_freq="epoch"),
    "criterion": partial(
        toy.job, stop=StopCriterionConf(metric="train/loss", min_delta=99, patience=11, freq=3)
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_state_resumes(tmp_path, kind):
    make = KINDS[kind]
    expected = make(tmp_path / "straight").fit()
    preempt(make, tmp_path / "resumed", 7)
    die(make, tmp_path / "resumed", 13)
    assert make(tmp_path / "resumed").fit() == expected
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_the_number_of_workers_may_change(tmp_path, reference):
    preempt(partial(toy.job, num_workers=2), tmp_path, 4)
    preempt(toy.job, tmp_path, 9)
    toy.job(tmp_path, num_workers=3).fit()
    support.assert_same_run(tmp_path, reference)


def test_no_consumed_example_is_read_again(tmp_path):
    def reads(first, last):
        data = toy.Noisy(50_000)
        trainer = toy.job(tmp_path, data=data, max_steps=last, cosine=False)
        trainer.state.step = first
        trainer.fit()
        return data.read

    before, after = reads(9_990, 10_000), reads(0, 10_003)
    # Each fit also reads the step after its last, for the checkpoint's fingerprint of the data.
    assert (len(before), len(after)) == (44, 16) and before[40:] == after[:4]
    assert not set(after) & set(before[:40])


def test_the_log_and_the_results_rewind_also_past_a_torn_line(tmp_path):
    class Writer(Callback):
        def on_step_end(self, run):
            (run.run_dir / "results").mkdir(exist_ok=True)
            (run.run_dir / f"results/field-step-{run.step:09d}.txt").touch(exist_ok=False)

    make = partial(toy.job, max_steps=20, summary_freq=1, save_network_freq=10)
    with pytest.raises(toy.Crash):
        make(tmp_path, callbacks=[Writer(), toy.At(13, toy.crash)]).fit()
    with (tmp_path / "metrics.jsonl").open("ab") as log:
        log.write(b"\0" * 200_000 + b'{"step": 1')
    make(tmp_path, callbacks=[Writer()]).fit()
    assert [line["step"] for line in support.read_log(tmp_path)] == list(range(1, 21))
    assert len(list((tmp_path / "results").iterdir())) == 20


def test_the_loss_scale_survives(tmp_path):
    settings = {"amp": True, "options": {"run_dir": tmp_path}}
    toy.dial(torch.ones(1), max_steps=1, amp_init_scale=256, **settings).fit()
    assert toy.dial(torch.ones(1), max_steps=2, **settings).fit().metrics["train/loss_scale"] == 256


def test_a_finished_run_trains_no_more(tmp_path, reference, capsys):
    shutil.copytree(reference, tmp_path, dirs_exist_ok=True)
    trainer = toy.job(tmp_path, loss_fn=lambda model, batch: 1 / 0)
    assert trainer.fit().step == 18 and "raise max_steps" in capsys.readouterr().out
    support.assert_same_run(tmp_path, reference)
    saved = support.saved_tensors(reference)["model.safetensors:0.weight"]
    assert torch.equal(trainer.state.model[0].weight, saved)


def test_the_script_goes_on_with_the_same_random_numbers(tmp_path):
    draws = []
    for _ in range(2):
        toy.dial(torch.ones(1), max_steps=2, options={"run_dir": tmp_path}).fit()
        draws.append(torch.rand(()))
    assert draws[0] == draws[1]


def test_an_unseeded_model_that_dies_before_its_first_checkpoint_warns(tmp_path):
    def make(run_dir, callbacks=()):
        trainer = toy.job(run_dir, callbacks=callbacks)
        torch.seed()
        trainer.state.model[0].reset_parameters()
        return trainer

    die(make, tmp_path, 2)
    with pytest.warns(OnwardWarning, match="initial weights differ"):
        make(tmp_path).fit()


def test_checkpoints_that_are_gone_are_not_passed_over_in_silence(tmp_path):
    die(toy.job, tmp_path, 7)
    die(toy.job, tmp_path, 8)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(OnwardWarning, match="are gone"):
        toy.job(tmp_path).fit()


def rate_at(run_dir, step):
    return next(line["train/lr"] for line in support.read_log(run_dir) if line["step"] == step)


def test_another_learning_rate_is_applied_once(tmp_path):
    def make(lr, steps):
        optimizer = partial(torch.optim.SGD, lr=lr)
        return toy.job(tmp_path, optimizer=optimizer, cosine=False, max_steps=steps, summary_freq=1)

    make(0.01, 3).fit()
    with pytest.warns(OnwardWarning, match="Applied.*lr from 0.01 to 0.002"):
        make(0.002, 6).fit()
    make(0.002, 9).fit()
    assert [rate_at(tmp_path, step) for step in (3, 4, 7)] == [0.01, 0.002, 0.002]


def test_a_rate_that_is_changed_between_two_fits_is_applied(tmp_path):
    trainer = toy.dial(torch.ones(1), max_steps=2, options={"run_dir": tmp_path})
    trainer.fit()
    trainer.state.optimizer.param_groups[0]["lr"], trainer.conf.max_steps = 0.25, 4
    with pytest.warns(OnwardWarning, match="lr from 1.0 to 0.25"):
        trainer.fit()
    assert trainer.state.model.weight == -2.5


def test_a_new_trainer_for_a_used_state_resumes(tmp_path, reference):
    trainer = toy.job(
        tmp_path, callbacks=[toy.At(7, lambda run: signal.raise_signal(signal.SIGINT))]
    )
    with pytest.raises(SystemExit):
        trainer.fit()
    again = toy.job(tmp_path)
    again.state = trainer.state
    again.fit()
    support.assert_same_run(tmp_path, reference)


def half_cosine(step, length):
    return (1 + math.cos(math.pi * step / length)) / 2


@pytest.mark.parametrize(
    ("schedule", "length", "message"),
    [
        (lambda o, n: lr_scheduler.CosineAnnealingLR(o, n), 80, "Applied.*T_max from 40 to 80"),
        (lambda o, n: lr_scheduler.LambdaLR(o, partial(half_cosine, length=n)), 80, "is applied"),
        (lambda o, n: lr_scheduler.CosineAnnealingLR(o, 40), 40, "goes on as it was built"),
    ],
)
def test_a_longer_run_says_what_becomes_of_its_schedule(tmp_path, schedule, length, message):
    def make(steps):
        return toy.job(
            tmp_path, scheduler=lambda o: schedule(o, steps), max_steps=steps, summary_freq=1
        )

    make(40).fit()
    with pytest.warns(OnwardWarning, match=message):
        assert make(80).fit().step == 80
    for step in (40, 60, 79):
        assert rate_at(tmp_path, step + 1) == pytest.approx(0.01 * half_cosine(step, length))


def test_the_ready_cosine_stretches_with_the_run(tmp_path):
    toy.job(tmp_path / "stretched", max_steps=8).fit()
    with pytest.warns(OnwardWarning, match="period from 6 to 14"):
        toy.job(tmp_path / "stretched", max_steps=16).fit()
    toy.job(tmp_path / "long", max_steps=16).fit()
    assert rate_at(tmp_path / "stretched", 12) == rate_at(tmp_path / "long", 12)


@pytest.mark.parametrize("with_folder", [True, False])
def test_fitting_again_in_one_process_goes_on(tmp_path, reference, with_folder):
    """As in a notebook, after an interrupt."""
    term = toy.At(7, lambda run: signal.raise_signal(signal.SIGINT))
    trainer = toy.job(tmp_path if with_folder else None, callbacks=[term])
    with pytest.raises(SystemExit):
        trainer.fit()
    trainer.fit()
    saved = support.saved_tensors(reference)["model.safetensors:0.weight"]
    assert torch.equal(trainer.state.model[0].weight, saved)


def folder_content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "seed was 0 and is now 5"),
        ({"grad_agg_freq": 3}, "step size.* was 4 and is now 6"),
        ({"data": toy.Noisy(30)}, "length was 22 and is now 30"),
        ({"data": toy.Stream()}, "order was shuffled"),
        (
            {"model": lambda: toy.net(9)},
            r"0.weight was saved as float32 \[8, 4\] but is now .*\[9, 4\]",
        ),
        ({"optimizer": torch.optim.SGD}, "was AdamW.*is now SGD"),
    ],
)
def test_a_resume_of_something_else_is_refused_and_changes_nothing(tmp_path, change, message):
    die(toy.job, tmp_path, 9)
    before, trainer = folder_content(tmp_path), toy.job(tmp_path, **change)
    with pytest.raises(CheckpointError, match=f"{message}.*init_from"):
        trainer.fit()
    assert folder_content(tmp_path) == before and trainer.state.step == 0


def test_a_second_job_on_a_live_folder_is_refused(tmp_path, reference):
    def intrude(run):
        with pytest.raises(CheckpointError, match="Another job"):
            toy.job(tmp_path).fit()

    toy.job(tmp_path, callbacks=[toy.At(7, intrude)]).fit()
    support.assert_same_run(tmp_path, reference)


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="config.yaml exists"):
        toy.job(tmp_path).fit()
    assert folder_content(tmp_path) == {tmp_path / "config.yaml": b"mine"}


def test_fit_works_in_a_thread(tmp_path, reference):
    thread = threading.Thread(target=toy.job(tmp_path, num_workers=1).fit)
    thread.start()
    thread.join()
    support.assert_same_run(tmp_path, reference)


def test_a_gan_resumes(tmp_path):
    def make(run_dir, callbacks=()):
        torch.manual_seed(0)
        model = nn.ModuleDict({"d": toy.net(), "g": nn.Linear(4, 4)})
        optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in model.items()}
        losses = {
            "d": lambda m, b: (m["d"](m["g"](torch.randn(2, 4))) - m["d"](b[0])).mean(),
            "g": lambda m, b: -m["d"](m["g"](torch.randn(2, 4))).mean(),
        }
        conf = TrainingConf(max_steps=9, batch_size=2, device="cpu")
        state = TrainState(model, optimizers)
        return Trainer(state, losses, toy.Noisy(), conf, run_dir=run_dir, callbacks=callbacks)

    make(tmp_path / "straight").fit()
    preempt(make, tmp_path / "resumed", 4)
    make(tmp_path / "resumed").fit()
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_the_clock_saves_and_ends_the_job(tmp_path, reference):
    for launches in range(1, 40):  # noqa: B007
        with contextlib.suppress(SystemExit):
            toy.job(tmp_path / "limited", time_limit_minutes=1e-9).fit()
            break
    assert launches >= 18
    support.assert_same_run(tmp_path / "limited", reference)
    toy.job(tmp_path / "often", save_every_minutes=1e-9).fit()
    assert support.checkpoint_steps(tmp_path / "often") == [16, 17, 18]
