"""`onward train --restarts`."""

import os
import signal
from pathlib import Path

import forked
import pytest
import support

from onward.status import read_status

MISHAPS = """
import os, signal, time
from onward import Callback

class Mishaps(Callback):
    def on_step_end(self, run):
        if run.step == 3 and not os.path.exists("crashed"):
            open("crashed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if run.step == 5 and not os.path.exists("go on"):
            arrived, notes = os.pipe()
            os.set_blocking(notes, False)
            signal.set_wakeup_fd(notes)
            open("waiting", "w").close()
            os.read(arrived, 1)
            time.sleep(0.2)  # A second signal would come now.
"""
WITH_MISHAPS = ["run_dir=run", "+callbacks._target_=mishaps.Mishaps"]
SAVING = ["training.save_network_freq=2", "training.save_in_background=false"]

# Takes the job's place as Python starts, and ends in the next way that $ENDS lists. A "+" before
# that means that it has made a checkpoint.
STAND_IN = """
import os, sys
if "ONWARD_SUPERVISOR" in os.environ:
    with open("starts", "a") as starts:
        number = starts.tell()
        starts.write(".")
    end = os.environ["ENDS"].split()[number]
    if end.startswith("+"):
        os.makedirs("run/attempts", exist_ok=True)
        os.makedirs(f"run/checkpoints/step-{number + 1:09d}")
    code = int(end.lstrip("+"))
    os._exit(code) if code >= 0 else os.kill(os.getpid(), -code)
"""


@pytest.mark.parametrize(
    ("ends", "code", "said"),
    [
        ("0", 0, ""),
        ("+143", 143, ""),
        ("-15", 143, ""),
        ("124 +1 0", 0, "The job hung. Restart 1 of 4.\nThe job failed with exit code 1. Restart"),
        ("+-9 1 +1 1 +124", 124, "The job hung. Giving up after 4 restarts."),
        ("+1 1 -9", 137, "killed by SIGKILL. Giving up, since 2 restarts in a row made no newer"),
        ("1 1 3", 3, "Giving up, since"),
    ],
)
def test_which_ends_are_followed_by_a_restart(job, ends, code, said):
    Path("sitecustomize.py").write_text(STAND_IN)
    environment = support.importing_from(Path.cwd()) | {"ENDS": ends}
    printed = forked.onward("train", job, "run_dir=run", "--restarts=4", env=environment, code=code)
    assert said in printed if said else not printed
    assert len(Path("starts").read_text()) == len(ends.split())


@pytest.fixture
def waiting(job):
    """Starts the job under a supervisor, and returns that once the job is in its fifth step."""
    started = []

    def start(*arguments, **options):
        (job.parent / "mishaps.py").write_text(MISHAPS)
        command = [*support.ONWARD, "train", job, *WITH_MISHAPS, *SAVING, "--restarts=2"]
        started.append(support.start(*command, *arguments, **options))
        support.wait_until(Path("waiting").exists, started[0])
        return started[0]

    yield start
    for process in started:
        process.kill()


def test_a_crash_is_resumed_exactly_and_one_ctrl_c_saves(job, waiting):
    supervisor = waiting()
    assert "libtorch" not in Path(f"/proc/{supervisor.pid}/maps").read_text()
    os.killpg(supervisor.pid, signal.SIGINT)  # As a terminal does.
    output = supervisor.communicate(timeout=120)[0]
    assert supervisor.returncode == 130, output
    assert output.count("Restart") == output.count("Interrupted by SIGINT") == 1
    assert [attempt.first_step for attempt in read_status("run").attempts] == [0, 2]
    Path("go on").touch()
    forked.onward("train", "run")
    forked.onward("train", job, *WITH_MISHAPS, *SAVING, "run_dir=straight")
    support.assert_same_run("run", "straight")


def test_the_ranks_die_with_their_supervisor(waiting):
    Path("crashed").touch()
    supervisor = waiting("--ranks=2")
    assert read_status("run").attempts[0].ranks == 2
    supervisor.kill()
    supervisor.communicate(timeout=120)  # Its output stays open as long as any of them lives.
    assert read_status("run").detail == "killed"


def test_a_mistake_that_only_the_job_finds_is_not_tried_again(job):
    printed = forked.onward("train", job, "model._target_=mine.Nett", "--restarts=3", code=1)
    assert printed.count("Error:") == 1 and "Nett" in printed and "Restart" not in printed


SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "node1"}


@pytest.mark.parametrize(
    ("override", "variables", "said"),
    [
        ("run_dir=null", {}, "needs a run_dir"),
        ("run_dir=run", {"RANK": "0", "WORLD_SIZE": "2"}, "--max-restarts"),
        ("run_dir=run", SRUN, "ONWARD_SRUN=apart"),
    ],
)
def test_what_cannot_be_restarted_is_refused(job, override, variables, said):
    environment = os.environ | variables
    assert said in forked.onward("train", job, override, "--restarts=1", env=environment, code=1)
    assert not Path("run").exists()
