"""`onward check` passes the state that Onward finds, and names the state and streams that fail."""

import re
from pathlib import Path
from textwrap import dedent

import pytest
from checking import difference, script, where

from onward import audit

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
