"""Tasks with srun's variables, and a stand-in for scontrol. tests/slurm has the real SLURM."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import ranks
import support
import torch
import torch._dynamo  # Or each task would load it for its optimizer.
import torch.distributed as dist
import toy
from yaml_job import job  # noqa: F401

from onward import TrainingConf, setup
from onward.cli import main
from onward.distributed import World, srun
from onward.distributed.setup import choose_device
from onward.errors import InputError, warn

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "node1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def update(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return update


def as_tasks(function, **variables):
    """What `function(rank)` returned or raised in each of srun's two tasks."""
    job_id = str(os.getpid())

    def task(rank):
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        os.environ.update(STEP, SLURM_JOB_ID=job_id, SLURM_TASK_PID=str(os.getpid()))
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), **variables)
        return function(rank)

    return ranks.outcomes(2, task)


def command(*arguments):
    sys.argv = ["onward", *arguments]
    with pytest.raises(SystemExit) as leaving:
        main()
    return leaving.value.code


def test_tasks_with_one_run_dir_are_one_job_that_warns_once():
    def train(rank):
        with warnings.catch_warnings(record=True, action="always") as caught:
            toy.job("run").fit()
            toy.job(max_steps=1).fit()
            warn("Once.")
        return World().rank, World().size, len(caught)

    assert as_tasks(train) == [(0, 2, 1), (1, 2, 0)]
    ranks.results(2, lambda rank: toy.job("straight").fit())
    support.assert_same_run("run", "straight")


def test_tasks_with_other_run_dirs_are_runs_of_their_own():
    def train(rank):
        for repeat in range(1 + rank):
            toy.job(f"run{rank}-{repeat}", seed=rank).fit()
        return World().size, "RANK" in os.environ

    assert as_tasks(train) == [(1, False)] * 2
    for rank in range(2):
        toy.job(f"straight{rank}", seed=rank).fit()
        support.assert_same_run(f"run{rank}-{rank}", f"straight{rank}")


def test_yaml_jobs_part_before_they_are_built(job):  # noqa: F811
    arguments = ["train", str(job), "shard=true"]
    assert as_tasks(lambda rank: command(*arguments, f"run_dir=run{rank}")) == [0, 0]
    assert ranks.results(1, lambda rank: command(*arguments, "run_dir=straight")) == [0]
    support.assert_same_run("run1", "straight")


def test_tasks_without_a_run_dir_are_not_merged_silently():
    def train(rank):
        with warnings.catch_warnings(record=True, action="always") as caught:
            toy.job(max_steps=2).fit()
        return World().size, any("ONWARD_SRUN=apart" in str(found.message) for found in caught)

    assert as_tasks(train) == [(2, True), (2, False)]
    assert as_tasks(train, ONWARD_SRUN="together") == [(2, False)] * 2
    assert as_tasks(train, ONWARD_SRUN="apart") == [(1, False)] * 2


def test_a_task_may_start_its_next_program_while_rank_0_is_still_in_the_last():
    def program(rank, number):
        Path(f"started-{rank}-{number}").touch()
        setup(TrainingConf(device="cpu"))
        assert World().gather(number) == [number] * 2
        if (rank, number) == (0, 0):
            support.wait_until(Path("started-1-1").exists)
            time.sleep(0.2)

    def script(rank):
        codes = []
        del os.environ["SLURM_TASK_PID"]
        for number in range(2):
            (process := ranks.FORK.Process(target=program, args=(rank, number))).start()
            process.join()
            codes.append(process.exitcode)
        return codes

    assert as_tasks(script) == [[0, 0]] * 2


def test_a_subprocess_of_a_task_trains_alone():
    def size_in_a_subprocess():
        def look():
            setup(TrainingConf(device="cpu"))
            os._exit(World().size)

        (process := ranks.FORK.Process(target=look)).start()
        process.join()
        return process.exitcode

    assert as_tasks(lambda rank: size_in_a_subprocess()) == [1, 1]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": 1},
        {"SLURM_PTY_PORT": 1234},
        {"SLURM_TASK_PID": os.getppid(), "RANK": 0, "WORLD_SIZE": 1},
        {"RANK": 1},
        {"ONWARD_CHECK": 1},
    ],
    ids=["one task", "a shell", "torchrun", "a rank's child", "onward check"],
)
def test_these_are_not_among_sruns_tasks(variables, environment):
    environment(**STEP | variables)
    assert srun.this_task() is None


@pytest.mark.parametrize(
    ("nodes", "host"),
    [
        ("gpu[007-009,12]", "gpu007"),
        ("a-1,b[2-3]", "a-1"),
        ("r[2,4]-n[07-09].ib,b1", "r2-n07.ib"),
        ("node1", "127.0.0.1"),
    ],
)
def test_the_tasks_meet_on_the_first_node_unless_the_user_says_where(nodes, host, environment):
    environment(**STEP | {"SLURM_STEP_NODELIST": nodes})
    assert srun.this_task().host == host
    environment(MASTER_ADDR="elsewhere", MASTER_PORT=1234)
    assert (srun.this_task().host, srun.this_task().port) == ("elsewhere", 1234)


def test_neighbouring_jobs_and_steps_have_ports_of_their_own(environment):
    ports = set()
    for job_id in range(8_000_000, 8_000_030):
        for step in range(4):
            environment(**STEP | {"SLURM_JOB_ID": job_id, "SLURM_STEP_ID": step})
            ports.add(srun.this_task().port)
    assert len(ports) == 120 and min(ports) > 1024 and max(ports) < 32768


def test_a_misspelt_switch_is_refused(environment):
    environment(**STEP, ONWARD_SRUN="0")
    with pytest.raises(InputError, match="together or apart"):
        setup(TrainingConf(device="cpu"))


@pytest.mark.parametrize(("visible", "index"), [(8, 3), (1, 0)])
def test_a_task_takes_its_own_gpu(visible, index, environment, monkeypatch):
    environment(**STEP | {"SLURM_LOCALID": 3})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert choose_device("auto") == torch.device("cuda", index)


def test_a_group_that_the_script_joined_is_left_alone(environment):
    def train(rank):
        dist.init_process_group("gloo")
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        os.environ.update(STEP, SLURM_PROCID=str(rank))
        toy.job(max_steps=2).fit()
        return World().size

    assert ranks.results(2, train) == [2, 2]


PREEMPTED = "JobState=RUNNING Requeue=1 PreemptEligibleTime=2025-01-01 PreemptTime=2025-01-02"
NOT_PREEMPTED = "JobState=RUNNING Requeue=1 PreemptEligibleTime=2025-01-01 PreemptTime=None"
ELEMENT = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}


@pytest.fixture
def stand_in(tmp_path, environment):
    """Puts a shell script on the PATH. scontrol shows $JOB, and notes what it requeues."""

    def add(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    environment(PATH=f"{tmp_path}:{os.environ['PATH']}")
    add("scontrol", 'case $1 in show) echo "$JOB";; requeue) echo $2 >> requeued;; esac')
    Path("requeued").touch()
    return add


def train_until_sigterm(rank):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(SystemExit) as leaving:
        toy.job("run", callbacks=[toy.At(2, lambda _: signal.raise_signal(signal.SIGTERM))]).fit()
    return leaving.value.code, Path("requeued").read_text().split()


@pytest.mark.parametrize(
    ("variables", "requeued"),
    [
        ({"JOB": PREEMPTED, **ELEMENT}, ["7_3"]),
        ({"JOB": NOT_PREEMPTED}, []),
        ({"JOB": PREEMPTED.replace("RUNNING", "COMPLETING")}, []),
        ({"JOB": PREEMPTED.replace("Requeue=1", "Requeue=0")}, []),
    ],
    ids=["preempted", "signalled", "cancelled in the grace time", "no requeue"],
)
def test_a_preempted_job_is_requeued_once_before_any_rank_leaves(variables, requeued, stand_in):
    assert as_tasks(train_until_sigterm, **variables) == [(143, requeued)] * 2
    assert support.checkpoint_steps("run") == [2]


def test_a_failure_of_scontrol_is_told_and_changes_no_exit_code(stand_in, environment, capfd):
    stand_in("scontrol", "echo Unable to contact the controller >&2; exit 1")
    environment(SLURM_JOB_ID=7)
    assert ranks.results(1, train_until_sigterm) == [(143, [])]
    assert "the job 7 isn't requeued: Unable to contact" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("code", "step", "shown", "requeued"),
    [
        (138, 9, NOT_PREEMPTED, ["7_3"]),
        (138, 5, NOT_PREEMPTED, []),
        (143, 9, NOT_PREEMPTED, []),
        (143, 5, PREEMPTED, ["7_3"]),
        (0, 9, PREEMPTED, []),
    ],
    ids=["time limit", "no progress", "cancelled", "preempted early", "finished"],
)
def test_the_example_requeues(code, step, shown, requeued, stand_in, environment):
    detail = signal.Signals(code - 128).name if code else "max_steps"
    after = {"state": "interrupted" if code else "finished", "detail": detail, "step": step}
    Path("status").write_text(json.dumps({"state": "interrupted", "detail": "SIGUSR1", "step": 5}))
    stand_in("onward", '[ "$2" = s3://bucket/3 ] && cat status')
    stand_in("srun", f"echo $@ > started; echo '{json.dumps(after)}' > status; exit {code}")
    environment(**ELEMENT, SLURM_JOB_ID=7, JOB=shown)
    script = ["bash", support.ROOT / "examples" / "slurm.sh"]
    ended = subprocess.run([*script, "s3://bucket/%a", "train.py", "--seed=%a"])
    assert Path("started").read_text().endswith("python train.py --seed=3\n")
    assert Path("requeued").read_text().split() == requeued
    assert ended.returncode == (0 if requeued else code)
