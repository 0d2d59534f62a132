"""`onward check` passes sound jobs, and names what is wrong with faulty ones."""

import json
import re
import sys
import warnings
from pathlib import Path

import pytest
import support
from checking import difference, script, where

from onward import audit
from onward.cli import main
from onward.errors import InputError


def test_a_model_built_without_a_seed():
    found = difference(seed="")
    assert where(found) == ("repeated", 0, "model tensor", "0.weight")
    assert "setup(conf)" in found.cause


@pytest.mark.parametrize(
    ("generator", "workers", "run", "step"),
    [
        ("np.random.default_rng(0)", 0, "restarted", 8),
        ("random.Random(0)", 2, "restarted", 8),
        ("np.random.default_rng()", 0, "repeated", 1),
    ],
)
def test_a_dataset_with_a_private_generator(generator, workers, run, step):
    found = difference(f"""
        conf.num_workers = {workers}
        data.own = {generator}
        data.noise = lambda: data.own.random()
    """)
    assert where(found) == (run, step, "batch", "batch[0] in call 1 of loss_fn")
    assert "private generator" in found.cause
    assert "the data's dataset.own" in found.cause


def test_a_loss_with_a_private_generator():
    found = difference("""
        own = torch.Generator().manual_seed(0)
        def loss_fn(model, batch):
            return model(batch[0] + torch.rand(2, generator=own)).square().mean()
    """)
    assert where(found)[:3] == ("restarted", 8, "loss")
    assert re.search("private generator.*loss_fn's variable own", found.cause)


COUNTER = """
class Counter(Callback):
    seen = 0
    def on_step_end(self, run):
        self.seen += 1
        {use}
callbacks = [Counter()]
"""


@pytest.mark.parametrize(
    ("use", "step", "kind", "name"),
    [
        ("model[2].bias.data += 0.001 * self.seen", 8, "model tensor", "2.bias"),
        ("optimizer.param_groups[0]['lr'] /= self.seen", 8, "optimizer setting", "lr of group 0"),
        ("run.log(seen=self.seen)", 8, "logged value", "seen"),
        ("run.log(timestep=self.seen)", 8, "logged value", "timestep"),
        ("self.seen % 5 or run.log(fifth=1)", 10, "logged value", "fifth"),
    ],
)
def test_a_callback_with_unsaved_state(use, step, kind, name):
    found = difference(COUNTER.format(use=use))
    assert where(found) == ("restarted", step, kind, name)
    assert "the callback Counter.seen from 7 to" in found.cause
    assert "on_checkpoint_save" in found.cause


def test_a_sum_that_is_emptied_at_each_record_still_shows():
    found = difference("""
        class Window(Callback):
            total = 0
            def on_step_end(self, run):
                self.total += run.examples
                if run.due(run.conf.summary_freq):
                    run.log(total=self.total)
                    self.total = 0
        callbacks = [Window()]
    """)
    assert where(found) == ("restarted", 12, "logged value", "total")
    assert (found.expected, found.found) == ("24", "20")


def test_unsaved_state_without_an_effect_yet_is_a_note():
    report = audit.check(script(COUNTER.format(use="self.seen < 500 or run.stop()")))
    assert report.ok
    [note] = report.notes
    assert "Counter.seen" in note


STEPPED_BY = {
    "callback": "class Stepper(Callback):\n"
    "    def on_step_end(self, run): scheduler.step()\n"
    "callbacks = [Stepper()]",
    "epoch": "class Stepper(Callback):\n"
    "    def on_epoch_end(self, run): scheduler.step()\n"
    "callbacks = [Stepper()]",
    "loss_fn": "plain = loss_fn\n"
    "def loss_fn(model, batch):\n"
    "    model.training and scheduler.step()\n"
    "    return plain(model, batch)",
}


@pytest.mark.parametrize(
    ("scheduler", "by", "step", "kind"),
    [
        ("CosineAnnealingLR(optimizer, conf.max_steps)", "callback", 8, "optimizer setting"),
        ("LambdaLR(optimizer, lambda step: 1 / (1 + step))", "loss_fn", 8, "optimizer setting"),
        # These two don't change the rate within the steps that are run.
        ("StepLR(optimizer, 5000)", "callback", 7, "scheduler"),
        ("StepLR(optimizer, 3)", "epoch", 7, "scheduler"),
    ],
)
def test_a_scheduler_left_out_of_the_state(scheduler, by, step, kind):
    change = f"scheduler = {scheduler}\n{STEPPED_BY[by]}\n"
    found = difference(change)
    assert where(found)[:3] == ("restarted", step, kind)
    assert f"the scheduler {scheduler.partition('(')[0]} is left out of the state" in found.cause
    assert audit.check(script(change + "parts = dict(extras={'scheduler': scheduler})")).ok


def test_a_save_that_changes_the_run():
    found = difference("""
        class Meddler(Callback):
            def on_checkpoint_save(self, run, checkpoint):
                model[2].bias.data += run.step
        callbacks = [Meddler()]
    """)
    assert where(found) == ("repeated", 7, "model tensor", "2.bias")
    assert "saving changes the run" in found.cause


def test_a_sound_script_passes_with_its_own_length_and_nothing_of_the_users_is_touched(tmp_path):
    path = script(f"""
        from onward.loggers import Logger
        class Loud(Logger):
            def start(self, run): Path("logger.txt").touch()
        class Witness(Callback):
            def on_step_end(self, run):
                run.log(step_time=time.perf_counter())
                with open({str(tmp_path / "seen")!r}, "a") as file:
                    print(run.step, run.max_steps, optimizer.param_groups[0]["lr"], file=file)
            def on_fit_end(self, run): Path("end.txt").touch()
        warmup = LinearLR(optimizer, 0.1, total_iters=conf.max_steps)
        parts = dict(scheduler=ChainedScheduler([warmup]), average=WeightAverage(model))
        callbacks, loggers = [Witness(), PerformanceCallback(warmup=0)], [Loud()]
    """)
    Path("real run").mkdir()
    Path("real run/metrics.jsonl").write_text("precious")
    report = audit.check(path)

    assert report.ok
    assert (report.steps, report.restart_step) == (12, 7)
    assert report.notes == ("Taken for measurements, and not compared: step_time.",)
    assert {str(file) for file in Path().rglob("*")} == {
        path.name,
        "real run",
        "real run/metrics.jsonl",
    }
    assert Path("real run/metrics.jsonl").read_text() == "precious"
    seen = [[*map(float, line.split())] for line in (tmp_path / "seen").read_text().splitlines()]
    assert [step for step, _, _ in seen] == [*range(1, 13), *range(1, 13), *range(8, 13)]
    for step, length, rate in seen:
        assert (length, rate) == (100_000, pytest.approx(0.001 + 0.009 * step / 100_000))


@pytest.mark.parametrize(
    "change",
    ["conf.max_steps = 4", COUNTER.format(use="run.step < 4 or run.stop()")],
    ids=["max_steps", "stop"],
)
def test_a_job_that_ends_sooner_is_restarted_sooner(change):
    report = audit.check(script(change))
    assert (report.ok, report.steps, report.restart_step) == (True, 4, 3)


def test_several_optimizers_a_closure_and_a_stream():
    report = audit.check(
        script("""
            class Stream:
                def __iter__(self): return (Points()[index] for index in range(18))
            data, loss_fn = Stream(), dict(first=loss_fn, last=loss_fn)
            optimizer = dict(
                first=torch.optim.Adam(model[0].parameters()),
                last=torch.optim.LBFGS(model[2].parameters(), max_iter=3, lr=0.1),
            )
        """)
    )
    assert report.ok
    assert ["replayed" in note for note in report.notes] == [True]


def test_a_callback_that_fits_a_model_of_its_own():
    report = audit.check(
        script("""
            class Prober(Callback):
                def on_validation_end(self, run, metrics):
                    head = nn.Linear(2, 1)
                    state = TrainState(head, torch.optim.SGD(head.parameters()))
                    brief = TrainingConf(max_steps=2, device="cpu")
                    trainer = Trainer(state, loss_fn, data, brief, run_dir="head")
                    metrics["head"] = trainer.fit().metrics["train/loss"]
            callbacks = [Prober(), PerformanceCallback(warmup=0)]
            callbacks[0].everyone, callbacks[0].unused = callbacks, nn.LazyLinear(1)
        """)
    )
    assert (report.ok, report.steps, report.notes) == (True, 12, ())
    assert not Path("head").exists()


def test_a_graph_with_a_huge_sparse_matrix():
    found = difference("""
        class Graph:
            own = np.random.default_rng(0)
            def __init__(self, examples):
                self.x = torch.stack([x for x, _ in examples])
                edge = torch.tensor(self.own.integers(10**6, size=(2, 1)))
                self.edges = torch.sparse_coo_tensor(edge, [1.0], (10**6, 10**6))
            def to(self, device): return self
        data, validation = Data(data, collate_fn=Graph), None
        def loss_fn(model, graph): return model(graph.x).square().mean()
    """)
    assert where(found) == ("restarted", 8, "batch", "batch.edges in call 1 of loss_fn")
    assert "private generator" in found.cause


def test_the_digits_recipe_passes_and_writes_nothing():
    report = audit.check("digits", ["loggers=[csv]", "run_dir=mine"])
    assert (report.ok, report.notes) == (True, ())
    assert not [*Path().iterdir()]


def test_an_error_in_the_users_code_keeps_its_traceback():
    path = script("""
        class Forgetful(Callback):
            def on_checkpoint_load(self, run, checkpoint): checkpoint["count"]
        callbacks = [Forgetful()]
    """)
    with pytest.raises(audit.JobError, match="(?s)restarted run.*Traceback.*KeyError: 'count'"):
        audit.check(path)
    assert not Path("final.txt").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data = []", "straight run of .* failed: The list is empty"),
        ("sys.exit()", r"without calling Trainer\.fit"),
        ("from onward.audit import check; check(__file__)", r"calls check\(\) itself"),
    ],
)
def test_a_job_that_cannot_be_checked(change, message):
    with pytest.raises(audit.JobError, match=message) as caught:
        audit.check(script(change))
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: audit.check("nowhere.py"), "no script nowhere.py"),
        (lambda: audit.check("digit"), "Did you mean 'digits'"),
        (lambda: audit.check("digits", "training.seed=1"), "a list of strings"),
        (lambda: audit.check("digits", steps=1), "at least 2"),
        (lambda: audit.check(script("conf.max_steps = 1")), "2 steps or more"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_command_hands_a_script_its_arguments(monkeypatch, capsys):
    path = script("assert sys.argv[1:] == ['--steps', '3', '--help'], sys.argv")
    words = ["check", "--json", "--steps", "6", str(path), "--steps", "3", "--help"]
    monkeypatch.setattr(sys, "argv", ["onward", *words])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # The command sets it.
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert json.loads(capsys.readouterr().out.splitlines()[0]) == {
        "ok": True,
        "steps": 6,
        "restart_step": 3,
        "difference": None,
        "notes": [],
    }


def test_the_command_catches_the_order_of_a_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    path = script("""
        words = [int(word) for word in {str(number) for number in range(400)}]
        data = torch.utils.data.Subset(data, words)
    """)
    printed = support.onward("check", path, code=1)
    assert "First difference: at step 1, the batch" in printed
    assert re.search("Likely cause: .*order of a set", printed)
