"""`onward check` passes sound jobs, and names what is wrong with faulty ones."""

import json
import re
import tempfile
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import forked
import pytest
import support

from onward import audit
from onward.errors import InputError

SCRIPT = """
import random, sys, time
from pathlib import Path
import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import *
from onward import *
from onward.callbacks import *

class Points:
    def __len__(self):
        return 400
    def noise(self):
        return np.random.randn() + random.random()
    def __getitem__(self, index):
        x = torch.tensor([index / 400, self.noise()], dtype=torch.float32)
        return x, x.sum(0, keepdim=True)

def loss_fn(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])

conf = TrainingConf(max_steps=100_000, batch_size=4, device="cpu")
{seed}
model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
data, validation = Points(), torch.utils.data.Subset(Points(), range(6))
callbacks, loggers, parts = [], [], dict()
{change}
state = TrainState(model, optimizer, **parts)
try:
    Trainer(
        state, loss_fn, data, conf, run_dir="real run", validation=validation,
        callbacks=callbacks, loggers=loggers,
    ).fit()
finally:
    Path("final.txt").write_text("the script went on")
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """An empty working folder. Afterwards no temporary folder is left."""
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    quick = SimpleNamespace(call=forked.call, DEVNULL=None)
    monkeypatch.setattr("onward.audit.runs.subprocess", quick)
    yield
    assert not [*(tmp_path / "temporary").iterdir()]


def script(change="", seed="setup(conf)"):
    path = Path("my träin.py")
    path.write_text(SCRIPT.format(change=dedent(change), seed=seed), encoding="utf-8")
    return path


def difference(*args, **kwargs):
    report = audit.check(script(*args, **kwargs))
    assert not report.ok
    return report.difference


def where(found):
    return found.run, found.step, found.kind, found.name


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


MODULE = """
class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.own = 0, torch.Generator().manual_seed(0)
        self.register_buffer("mean", torch.zeros(()), persistent=False)
    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(), 0.1)
        return x / self.calls + self.mean + torch.rand((), generator=self.own)
"""
SOUND = {
    "a module's own state": MODULE + "model.append(Drifting())",
    "as deep in the loss as a fit looks": MODULE
    + dedent("""
        held = [[[Drifting()]]]
        def loss_fn(model, batch): return held[0][0][0](model(batch[0])).square().mean()
    """),
    "parameters outside the model, in any order": """
        a, b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.ones(()))
        groups = [dict(params=[a], eps=0.1), dict(params=[b], eps=0.2)]
        Path("turn").open("a").write("x")
        groups = groups[:: (-1) ** len(Path("turn").read_text())]
        optimizer = torch.optim.Adam([dict(params=model.parameters()), *groups])
        def loss_fn(model, batch): return (a + b * model(batch[0])).square().mean()
    """,
    "a callback that prunes and sets dropout": """
        from torch.nn.utils import prune
        class Change(Callback):
            def on_step_end(self, run):
                if run.step == 3:
                    model[1].p = 0.5
                    prune.l1_unstructured(model[0], "weight", 0.5)
        callbacks = [Change()]
    """,
    "weights that are swapped for validation": """
        swa = torch.optim.swa_utils.AveragedModel(model)
        class Swap(Callback):
            def on_step_end(self, run): swa.update_parameters(model)
            def on_validation_start(self, run, *_):
                for a, b in zip(model.parameters(), swa.parameters()):
                    a.data, b.data = b.data, a.data
            on_validation_end = on_validation_start
        callbacks, parts = [Swap()], dict(extras=dict(swa=swa))
    """,
    "an optimizer with an eval mode": """
        import schedulefree
        optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    """,
}


@pytest.mark.parametrize("job", SOUND)
def test_what_onward_saves_by_itself_passes(job):
    report = audit.check(script(SOUND[job]))
    assert (report.difference, report.notes) == (None, ())


def test_a_counter_in_a_variable_of_the_loss():
    found = difference("""
        calls = [0]
        def loss_fn(model, batch):
            calls[0] += 1
            return model(batch[0]).square().mean() / calls[0]
    """)
    assert where(found)[:3] == ("restarted", 8, "loss")
    assert re.search("variable calls.*attribute of the model", found.cause)


def test_state_that_only_a_validation_changes():
    found = difference("""
        class Patience(Callback):
            waited = 0
            def on_validation_end(self, run, metrics):
                self.waited += 1
                run.log(waited=self.waited)
        callbacks = [Patience()]
    """)
    assert where(found) == ("restarted", 12, "logged value", "waited")
    assert "the callback Patience.waited from 1 to" in found.cause


def test_a_callback_that_changes_the_scripts_own_conf_is_heard():
    path = script("""
        class Clip(Callback):
            def on_step_end(self, run):
                conf.grad_clip_max_norm = 0.5
                assert run.conf.grad_clip_max_norm == 0.5
        callbacks = [Clip()]
    """)
    assert audit.check(path).ok


def test_data_that_has_changed_at_the_restart():
    report = audit.check(
        script("""
            import warnings
            warnings.simplefilter("ignore")
            Path("starts").open("a").write("x")
            x = torch.full((40, 2), float(Path("starts").read_text() == "xxx"))
            data = torch.utils.data.TensorDataset(x, x[:, :1])
        """)
    )
    assert where(report.difference)[:3] == ("restarted", 8, "batch")
    assert report.difference.cause.startswith("the data has changed")
    assert "differs at step 8 from the run before its restart" in report.notes[0]


def test_a_divergence_warning_alone_fails_the_check():
    found = difference("""
        from onward.errors import DivergenceWarning, warn
        class Doubt(Callback):
            def on_checkpoint_load(self, run, checkpoint): warn("It differs.", DivergenceWarning)
        callbacks = [Doubt()]
    """)
    assert (found.kind, found.cause) == ("warning", "It differs.")


STREAM = """
class Stream:
    place, epoch, held = 0, 0, ()
    def __iter__(self):
        while self.place < 200 or self.held:
            while self.place < 200 and len(self.held) < (1 if self.place < {fills_at} else 9):
                self.held, self.place = (*self.held, self.place), self.place + 1
            index, self.held = self.held[0], self.held[1:]
            yield torch.tensor([index / 200, self.epoch]), torch.zeros(1)
        self.place, self.epoch = 0, self.epoch + 1
    def state_dict(self): return dict((key, getattr(self, key)) for key in {saved!r}.split())
    def load_state_dict(self, state): vars(self).update(state)
data = Stream()
"""


@pytest.mark.parametrize(
    ("saved", "fills_at", "steps"),
    [("place epoch", 0, [8]), ("place epoch", 90, range(23, 51)), ("place held", 0, range(50, 53))],
    ids=["a buffer", "a buffer that fills later", "the epoch"],
)
def test_a_stream_whose_state_leaves_something_out(saved, fills_at, steps):
    report = audit.check(script(STREAM.format(saved=saved, fills_at=fills_at)))
    assert (report.difference.kind, report.difference.step in steps) == ("batch", True), report
    assert report.restart_step < report.difference.step
    assert "the stream doesn't come back to its place" in report.difference.cause


def test_a_stream_with_all_of_its_state_passes():
    report = audit.check(script(STREAM.format(saved="place epoch held", fills_at=90)))
    assert (report.difference, report.notes) == (None, ())


def test_a_stream_that_keeps_a_file_open_passes():
    Path("numbers").write_text("".join(f"{n}\n" for n in range(120)))
    report = audit.check(
        script("data = ((torch.ones(2) * int(n), torch.ones(1)) for n in open('numbers'))")
    )
    assert report.ok, report


def test_a_packer_around_a_shuffled_hugging_face_stream_passes_since_it_is_replayed():
    report = audit.check(
        script("""
            import datasets
            rows = datasets.Dataset.from_dict(dict(n=range(200))).to_iterable_dataset(4)
            class Packer:
                def __init__(self): self.source = rows.shuffle(seed=0, buffer_size=16)
                def __iter__(self):
                    for row in self.source:
                        yield torch.ones(2) * row["n"] / 200, torch.ones(1)
                def state_dict(self): return self.source.state_dict()
                def load_state_dict(self, state): self.source.load_state_dict(state)
            data, conf.max_steps = Packer(), 120
        """)
    )
    assert report.ok, report
    assert any("replayed" in note for note in report.notes)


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


def test_the_command_hands_a_script_its_arguments():
    path = script("assert sys.argv[1:] == ['--steps', '3', '--help'], sys.argv")
    printed = support.onward("check", "--json", "--steps", 6, path, "--steps", 3, "--help")
    assert json.loads(printed.splitlines()[0]) == {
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
