"""Jobs on a real SLURM, against the bits of uninterrupted runs. Only `make test-slurm` runs it."""

import os
import shlex
import sys
import time
from pathlib import Path

import pytest
import ranks
import support
import toy
from slurm import cluster

from onward.status import read_status

TRAIN = str(Path(__file__).with_name("train.py"))
EXAMPLE = [
    "--nodes=1",
    "--gpus-per-node=0",
    "--cpus-per-task=1",
    support.ROOT / "examples/slurm.sh",
]
TORCHRUN = shlex.join(support.torchrun(2))


@pytest.fixture(scope="module", autouse=True)
def slurm(tmp_path_factory):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = f"{support.ROOT / 'src'}:{support.ROOT / 'tests'}"
    with cluster.running(tmp_path_factory.mktemp("slurm")):
        yield


@pytest.fixture(autouse=True)
def empty_queue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    cluster.cancel_all()
    for output in tmp_path.glob("slurm-*.out"):
        print(output.read_text())


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """Uninterrupted runs without SLURM, by their number of ranks."""
    folders = {size: tmp_path_factory.mktemp("straight") for size in (1, 2)}
    for size, folder in folders.items():
        ranks.results(size, lambda _, to=folder: toy.job(to).fit())
    return folders


def submit(*arguments, waiting=("run",)):
    """The job's id, once those runs wait in their seventh step."""
    options = ["--parsable", "--open-mode=append", "--export=ALL,WAIT=1"]
    job = cluster.run("sbatch", *options, *arguments)
    wait_for(waiting)
    return job


def wait_for(runs):
    cluster.wait_until(lambda: all(Path(f"{name}.waits").exists() for name in runs))


def in_a_shell(command):
    """As if it were typed after `srun --pty bash`, where only the first task has a terminal."""
    return f"srun -n2 --pty bash -c 'test -t 0 || exit 0; {command}; exit'"


def preempt(cpus=4):
    cluster.run("sbatch", "--partition=high", f"--ntasks={cpus}", "--wrap=true")


def end_of(job):
    """Its last state, and how often it was requeued."""

    def has_ended():
        state = cluster.show(job)["JobState"]
        if state == "PENDING":  # SLURM would hold a requeued job back for two minutes.
            time.sleep(3)  # It can't start one in the same second in which that ended.
            cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
        return state in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    cluster.wait_until(has_ended)
    return cluster.show(job)["JobState"], int(cluster.show(job)["Restarts"])


def assert_resumed(run_dir, straight, signal):
    first, second = read_status(run_dir).attempts
    assert (first.outcome, first.detail) == ("interrupted", signal)
    assert first.step == second.first_step == 7
    support.assert_same_run(run_dir, straight)


@pytest.mark.parametrize(
    "command",
    [
        f"srun -n2 python {TRAIN} run",
        f"srun -n2 bash -c 'python {TRAIN} run; exit $?'",
        f"srun -n1 {TORCHRUN} {TRAIN} run",
        in_a_shell(f"srun --overlap -n2 python {TRAIN} run"),
    ],
    ids=["plain", "wrapped", "torchrun", "from a shell"],
)
def test_srun_forms_one_job(command, straight):
    support.run("script", "--return", "--command", command, "/dev/null", input="")
    assert [attempt.ranks for attempt in read_status("run").attempts] == [2]
    support.assert_same_run("run", straight[2])


def test_the_command_forms_one_job_with_shards():
    arguments = ["train", "digits", "shard=true", "training.max_steps=20"]
    support.run("srun", "-n2", "onward", *arguments, "run_dir=run")
    support.onward(*arguments, "run_dir=straight", "--ranks=2")
    support.assert_same_run("run", "straight")


def test_tasks_with_other_run_dirs_are_runs_of_their_own(straight):
    support.run("srun", "-n2", "bash", "-c", f"python {TRAIN} run$SLURM_PROCID")
    support.assert_same_run("run0", straight[1])
    support.assert_same_run("run1", straight[1])


@pytest.mark.parametrize(
    "command",
    [
        f"sbatch --wait -n2 --wrap 'python {TRAIN} run'",
        f"srun -n2 bash -c '((SLURM_PROCID)) || sbatch --wait --wrap \"python {TRAIN} run\"'",
        in_a_shell(f"python {TRAIN} run"),
        f"srun -n2 python -c \"import os; int(os.getenv('SLURM_PROCID')) or "
        f"os.system('python {TRAIN} run')\"",
    ],
    ids=["batch script", "batch script from a task", "shell", "subprocess"],
)
def test_a_process_that_only_inherits_the_variables_trains_alone(command, straight):
    support.run("script", "--return", "--command", command, "/dev/null", input="")
    support.assert_same_run("run", straight[1])


def test_the_example_requeues_each_element_of_an_array_at_the_time_limit(straight):
    # SLURM looks at its clock every 30 s, and may signal up to 60 s early.
    options = ["--array=0-1", "--ntasks-per-node=2", "--time=2", "--signal=USR1@50"]
    job = submit(*options, *EXAMPLE, "run%a", TRAIN, "run%a", waiting=["run0", "run1"])
    for index in range(2):
        assert end_of(f"{job}_{index}") == ("COMPLETED", 1)
        assert_resumed(f"run{index}", straight[2], "SIGUSR1")


@pytest.mark.parametrize(
    ("launcher", "size"),
    [("srun --kill-on-bad-exit python", 2), (f"srun -n1 {TORCHRUN}", 2), ("python", 1)],
    ids=["srun", "torchrun", "no launcher"],
)
def test_a_preempted_job_is_requeued(launcher, size, straight):
    job = submit("--ntasks=2", f"--wrap={launcher} {TRAIN} run")
    preempt()
    assert end_of(job) == ("COMPLETED", 1)
    assert_resumed("run", straight[size], "SIGTERM")
    assert cluster.show(job)["PreemptTime"] == "None", "or a later signal would pass for another"


def test_only_the_preempted_element_of_an_array_is_requeued(straight):
    command = f"--wrap=srun python {TRAIN} run$SLURM_ARRAY_TASK_ID"
    job = submit("--array=0-1", "--hold", command, waiting=[])
    cluster.run("scontrol", "update", f"JobId={job}_0", "Partition=high")
    cluster.run("scontrol", "release", job)
    wait_for(["run0", "run1"])
    assert cluster.show(f"{job}_1")["JobId"] == job, "this one has the id that stands for both"
    preempt(cpus=3)
    assert end_of(f"{job}_1") == ("COMPLETED", 1)
    assert_resumed("run1", straight[1], "SIGTERM")
    assert cluster.show(f"{job}_0")["Restarts"] == "0"
    assert read_status("run0").state == "running"


def test_the_example_requeues_a_job_that_is_preempted_before_it_trains():
    Path("slow.py").write_text(
        "import os, time\n"
        "open('run.waits', 'w')\n"
        "time.sleep(0 if 'SLURM_RESTART_COUNT' in os.environ else 200)\n"
    )
    job = submit("--ntasks-per-node=2", *EXAMPLE, "run", "slow.py")
    preempt()
    assert end_of(job) == ("COMPLETED", 1)


@pytest.mark.parametrize(
    ("options", "state"), [([], "CANCELLED"), (["--signal=TERM"], "FAILED")], ids=["job", "signal"]
)
def test_a_cancelled_job_saves_and_stays_out_of_the_queue(options, state):
    job = submit("--ntasks-per-node=2", *EXAMPLE, "run", TRAIN, "run")
    cluster.run("scancel", *options, job)
    assert end_of(job) == (state, 0)
    status = read_status("run")
    assert (status.state, status.checkpoints[-1]) == ("interrupted", 7)
