"""A real SLURM of one node. It has no authentication, so it starts only where nobody reaches it."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

GRACE_SECONDS = 20

CONFIG = """\
ClusterName=onward
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=node01 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=low Nodes=node01 Default=YES PriorityTier=1 GraceTime={grace}
PartitionName=high Nodes=node01 PriorityTier=2 PreemptMode=OFF
"""


def run(*command, check=True):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout.strip()


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, run("scontrol", "show", "job")
        time.sleep(0.2)


def show(job):
    """The fields of `scontrol show job`."""
    return dict(re.findall(r"(\S+?)=(\S*)", run("scontrol", "show", "job", job)))


def cancel_all():
    run("scancel", "--user=root")
    wait_until(lambda: not run("squeue", "--noheader"))


@contextmanager
def running(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this by `make test-slurm`."
    assert shutil.which("slurmd"), "Install SLURM: apt install slurmctld slurmd slurm-client"
    run("ip", "link", "set", "lo", "up")
    # SLURM resolves no address on a machine whose only one is 127.0.0.1.
    run("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, grace=GRACE_SECONDS))
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SRUN"))]:
        del os.environ[name]
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with ExitStack() as stack:
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node01"]):
            daemon = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)
        wait_until(lambda: run("sinfo", "--noheader", "--format=%t", check=False) == "idle", 60)
        yield
