"""Whether this process is one of several tasks that srun has started, and where those meet."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from onward.errors import InputError

SWITCH = "ONWARD_SRUN"
OPT_OUT = f"If srun's tasks are meant to be runs of their own, set {SWITCH}=apart."
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Task:
    rank: int
    size: int
    local_rank: int
    step: str
    """Such as "1234.0": SLURM's name for this call of srun."""
    host: str
    port: int


def this_task() -> Task | None:
    """None unless this process should be a rank of one job with srun's other tasks."""
    env = os.environ
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PROCID" not in env:
        return None
    if env.get(SWITCH, "") not in ("", "together", "apart"):
        raise InputError(f"{SWITCH} must be together or apart, not {env[SWITCH]!r}.")
    has_other_launcher = ("RANK" in env and "WORLD_SIZE" in env) or "ONWARD_CHECK" in env
    if env.get(SWITCH) == "apart" or has_other_launcher or not _is_the_tasks_program():
        return None
    job, step = int(env.get("SLURM_JOB_ID", 0)), int(env.get("SLURM_STEP_ID", 0))
    nodes = env["SLURM_STEP_NODELIST"]
    return Task(
        rank=int(env["SLURM_PROCID"]),
        size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env.get("SLURM_LOCALID", 0)),
        step=f"{job}.{step}",
        host=env.get("MASTER_ADDR") or (LOOPBACK if nodes == _first(nodes) else _first(nodes)),
        # Jobs with near ids and their steps all get other ports, below those that Linux hands out.
        port=int(env.get("MASTER_PORT") or 20_000 + (97 * job + step) % 9_001),
    )


def keep_apart() -> None:
    """From now on, neither this process nor its children join srun's other tasks."""
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        os.environ[SWITCH] = "apart"


def _first(nodes: str) -> str:
    """The first name in a compressed list: "a2-n07" for "a[2,4]-n[07-09],b1"."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _is_the_tasks_program() -> bool:
    """Every descendant of a task inherits srun's variables, even a job that it submits. Those that
    count are the task itself, and the program that a wrapper such as a shell script starts."""
    env, ancestors = os.environ, _ancestors()
    may_be_a_ranks_child, may_be_in_a_shell = "RANK" in env, "SLURM_PTY_PORT" in env
    task = int(env.get("SLURM_TASK_PID", -1))
    if task != os.getpid() and task not in ancestors:
        # Either this has left the task as a daemon, or a container hides the task from it.
        is_daemon = Path(f"/proc/{task}").exists()
        return not (is_daemon or may_be_a_ranks_child or may_be_in_a_shell)
    wrappers = ancestors[: ancestors.index(task) + 1] if task in ancestors else []
    if any(".batch]" in _read(starter, "cmdline") for starter in ancestors[len(wrappers) :][:1]):
        return False  # slurmstepd's title says that the task is a batch script.
    if wrappers and may_be_in_a_shell and _target(task, "fd/0").startswith("/dev/pts/"):
        return False
    if env.get(SWITCH) == "together" and not may_be_a_ranks_child:
        return True
    # A Python program that starts others is a sweep, a pool or a launcher, and not a wrapper.
    return not any(Path(_target(pid, "exe")).name.startswith("python") for pid in wrappers)


def _ancestors() -> list[int]:
    """This process's parent, then its parent, and so on as far as they can be seen."""
    found = [os.getppid()]
    while parent := re.search(r"^PPid:\s*([1-9]\d*)", _read(found[-1], "status"), re.MULTILINE):
        found.append(int(parent[1]))
    return found


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _target(pid: int, link: str) -> str:
    try:
        return str(Path(f"/proc/{pid}/{link}").readlink())
    except OSError:
        return ""
