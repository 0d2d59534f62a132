import io
import os
import re
import signal
import sys
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from types import SimpleNamespace

import pytest
import support
import torch

from onward import Callback, Trainer, TrainingConf, TrainState, setup
from onward.fit import console
from onward.text.formatting import format_duration


def train(run_dir=None, at=(), figures=(), data=None, **options):
    """`at` maps steps to what should happen in them."""

    class Script(Callback):
        def on_step_end(self, run):
            dict(at).get(run.step, bool)()

    conf = TrainingConf(**{"max_steps": 20, "batch_size": 4, "print_stats_freq": 5} | options)
    setup(conf)
    model = torch.nn.Linear(2, 1)
    Trainer(
        TrainState(model, torch.optim.SGD(model.parameters(), 0.125)),
        lambda model, x: {"accuracy": 0.5, "loss": model(x).square().mean(), **dict(figures)},
        torch.randn(16, 2) if data is None else data,
        conf,
        run_dir=run_dir,
        callbacks=[Script()],
    ).fit()


class Terminal:
    """The far end of a pty. It knows the few codes that the bar uses, and wraps no line."""

    def __init__(self, descriptor):
        self.received = b""
        self.reader = threading.Thread(target=self._read, args=[descriptor])
        self.reader.start()

    def _read(self, descriptor):
        with suppress(OSError):
            while chunk := os.read(descriptor, 2**16):
                self.received += chunk

    def rows(self):
        rows, row = [""], 0
        for token in re.findall(
            r"\x1b\[[?\d;]*\w|\n|[^\x1b\r\n]+", self.received.decode(errors="ignore")
        ):
            if token == "\n":
                row += 1
                rows += [""] * (row == len(rows))
            elif token == "\x1b[1A":
                row -= 1
            elif token == "\x1b[2K":
                rows[row] = ""
            elif not token.startswith("\x1b"):
                rows[row] += token
        return [row.rstrip() for row in rows if row.strip()]

    def wait_for(self, pattern):
        """The rows, once they show `pattern`."""
        found = []

        def shows():
            found[:] = self.rows()
            return re.search(pattern, "\n".join(found), re.DOTALL)

        support.wait_until(shows, timeout=30)
        return found


@pytest.fixture
def terminal(monkeypatch):
    pty = pytest.importorskip("pty")

    @contextmanager
    def terminal(columns=100, kind="xterm", stderr=None):
        for name in ("TTY_INTERACTIVE", "TTY_COMPATIBLE", "FORCE_COLOR", "NO_COLOR"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("TERM", kind)
        monkeypatch.setenv("COLUMNS", str(columns))
        far, near = pty.openpty()
        screen = Terminal(far)
        try:
            with (
                os.fdopen(near, "w", encoding="utf-8") as stream,
                redirect_stdout(stream),
                redirect_stderr(stderr or stream),
            ):
                yield screen
        finally:
            screen.reader.join(10)
            os.close(far)

    return terminal


def test_a_file_gets_plain_lines_from_the_resumed_step(tmp_path):
    train(tmp_path / "run", max_steps=10)
    with (tmp_path / "out").open("w") as file, redirect_stdout(file):
        train(tmp_path / "run")
    text = (tmp_path / "out").read_bytes().decode()
    assert "\x1b" not in text and "\r" not in text
    assert "Resuming at step 10" in text and "Finished at step 20" in text
    first, last = [line for line in text.splitlines() if line.startswith("step")]
    figures = r"loss \S+  accuracy 0.5  lr 0.125  \S+ examples/s"
    assert re.fullmatch(rf"step 15/20  {figures}  .+ left", first)
    assert re.fullmatch(rf"step 20/20  {figures}", last)


def test_the_pace_counts_this_start_only_and_forgets_the_warm_up(tmp_path, monkeypatch, capsys):
    train(tmp_path, max_steps=10)
    clock = [0.0]
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    ticks = {step: lambda: clock.append(clock.pop() + 2) for step in range(12, 101)}
    train(tmp_path, {11: lambda: clock.append(clock.pop() + 32), **ticks}, max_steps=100)
    lines = dict(re.findall(r"step (\d+)/100 .*lr 0.125  (.*)", capsys.readouterr().out))
    assert lines["15"] == "0.5 examples/s  11 min 20 s left"  # 20 examples and 5 steps in 40 s
    assert lines["20"] == "2 examples/s  2 min 40 s left"


def test_the_bar_starts_at_the_resumed_step_and_leaves_only_text_behind(tmp_path, terminal):
    train(tmp_path, max_steps=10)
    with terminal() as screen:
        bar = r"step 16/20  [━╸╺]+  loss \S+  accuracy 0.5  lr 0.125  \S+ ex/s  .+ left$"
        train(
            tmp_path,
            {11: lambda: screen.wait_for("step 11/20  ━"), 16: lambda: screen.wait_for(bar)},
        )
    assert min(map(int, re.findall(rb"step (\d+)/", screen.received))) >= 10
    starts = ["Training", "Resuming", "step", "Finished", "The"]
    assert [row.split()[0] for row in screen.rows()] == starts
    assert screen.rows()[2].startswith("step 20/20  loss ")


@pytest.mark.parametrize(
    ("columns", "bar"),
    [
        (7, r"step 7/"),
        (30, r"step 7/20  loss \S+"),
        (80, r"step 7/20  [━╸╺]+  loss \S+  (accuracy 0.5  )?lr 0.125  \S+ ex/s  [^\n]+ left"),
    ],
)
def test_a_narrow_bar_keeps_what_matters_and_the_rest_gets_lines(columns, bar, terminal):
    def look():
        assert len(screen.wait_for(rf"\n{bar}$")[-1]) <= columns

    with terminal(columns) as screen:
        train(at={7: look}, figures={f"a_rather_long_name_{n}": n for n in range(30)})
    assert sum("a_rather_long_name_29 29" in row for row in screen.rows()) == 4
    assert not any("━" in row for row in screen.rows())


def test_the_bar_erases_nothing_that_was_written_past_it(terminal):
    def write():
        screen.wait_for("step 7/20.*loss")
        os.write(sys.stdout.fileno(), b"from another rank\nand more\n")
        screen.wait_for("and more\nstep 7/20")

    with terminal() as screen:
        train(at={7: write})
    assert "from another rank\nand more\n" in "\n".join(screen.rows())


def test_what_the_users_code_prints_comes_out_as_it_was(terminal):
    path = "/some" + "/long/path" * 9

    def talk():
        print("Warning: see", path, file=sys.stderr)
        print("[/bold] :smile:", end="", flush=True)

    with terminal(40) as screen:
        train(at={3: lambda: screen.wait_for("step 3/20"), 4: talk})
    assert screen.rows()[1:3] == [f"Warning: see {path}", "[/bold] :smile:"]


def test_a_redirected_stderr_stays_redirected(terminal):
    with terminal(stderr=(errors := io.StringIO())) as screen:
        train(at={3: lambda: print("careful", file=sys.stderr)})
    assert "careful\n" in errors.getvalue()
    assert b"careful" not in screen.received


def test_a_kill_would_leave_the_cursor_visible(terminal):
    def look():
        screen.wait_for("step 3/20")
        assert screen.received.rfind(b"\x1b[?25h") > screen.received.rfind(b"\x1b[?25l")

    with terminal() as screen:
        train(at={3: look})


def test_ctrl_c_is_acknowledged_before_the_step_ends(tmp_path, terminal):
    def press():
        signal.raise_signal(signal.SIGINT)
        screen.wait_for("Stopping after this step")

    with terminal() as screen, pytest.raises(SystemExit, match="130"):
        train(tmp_path, {7: press})
    assert screen.rows()[2:] == [
        "Interrupted by SIGINT at step 7. Saved: the same command resumes it."
    ]


def test_a_forked_worker_prints_past_the_bar(terminal):
    def fork():
        if (child := os.fork()) == 0:
            os._exit(int(sys.stdout is not stream or sys.stderr is not stream))
        assert sys.stdout is not stream
        assert os.waitpid(child, 0)[1] == 0

    with terminal():
        stream = sys.stdout
        train(at={3: fork})


def test_a_stream_of_unknown_length_shows_its_epoch(terminal):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.ones(16, 2))

    with terminal() as screen:
        train(at={6: lambda: screen.wait_for("step 6  epoch 2/3")}, data=Stream(), max_epochs=3)
    assert "Finished at step 12: it reached max_epochs." in screen.rows()


def test_a_dumb_terminal_gets_plain_lines(terminal):
    with terminal(kind="dumb") as screen:
        train()
    assert b"\x1b" not in screen.received
    assert sum(row.startswith("step ") for row in screen.rows()) == 4


def test_names_stay_text_in_any_encoding(tmp_path):
    with (tmp_path / "out").open("w", encoding="ascii") as file, redirect_stdout(file):
        train(figures={"\x1b[2J\nσ": 1, "scale": 65536})
    assert (tmp_path / "out").read_text().count(r"\x1b[2J\n\u03c3 1  ") == 4
    assert "scale 65536" in (tmp_path / "out").read_text()


def test_a_closed_pipe_ends_nothing(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with (
        os.fdopen(writing, "w") as pipe,
        redirect_stdout(pipe),
    ):  # Closing it flushes, as an exit does.
        train(tmp_path)
    assert support.checkpoint_steps(tmp_path) == [20]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.04, "0.0 s"),
        (9.96, "10 s"),
        (59.6, "1 min 0 s"),
        (12_000, "3 h 20 min"),
        (10**6, "11 d 13 h"),
    ],
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("layer", "frozen", "told"),
    [
        (torch.nn.Dropout, False, True),
        (torch.nn.Dropout, True, False),
        (torch.nn.ReLU, False, False),
    ],
)
def test_the_start_names_a_part_that_trains_without_its_dropout(capsys, layer, frozen, told):
    backbone = torch.nn.Sequential(torch.nn.Linear(2, 2), layer()).requires_grad_(not frozen)
    model = torch.nn.Sequential(backbone.eval(), torch.nn.Linear(2, 1))
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    Trainer(
        state, lambda model, x: model(x).sum(), torch.ones(4, 2), TrainingConf(max_steps=1)
    ).fit()
    assert ("0 will train in eval mode" in capsys.readouterr().out) == told
