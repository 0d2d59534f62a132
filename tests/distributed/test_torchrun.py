"""Jobs under torchrun itself."""

import signal
import sys
from pathlib import Path

import ranks
import support
import toy

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

KILLED_ONCE = """
import os, signal
import toy

def fail_once(run):
    if not os.path.exists(f"failed-{run.rank}"):
        open(f"failed-{run.rank}", "w").close()
        if run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        # Stuck, as in NCCL. Its agent restarts it without counting that, unlike the other agent.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pause()

print("A worker starts.", flush=True)
toy.job("run", callbacks=[toy.At(12, fail_once)]).fit()
"""


def test_two_nodes_finish_a_job_in_which_a_worker_was_killed(tmp_path):
    ranks.results(2, lambda rank: toy.job(tmp_path / "straight").fit())
    (tmp_path / "train.py").write_text(KILLED_ONCE)
    options = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{ranks.free_port()}"]
    environment = support.importing_from(Path(toy.__file__).parent)
    agents = [
        support.start(
            *TORCHRUN, *options, "--rdzv-id=test", "train.py", cwd=tmp_path, env=environment
        )
        for _ in range(2)
    ]
    try:
        output = "".join(agent.communicate(timeout=240)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0], output
    assert output.count("A worker starts.") == 4 and output.count("Resuming at step") == 1
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_the_command_starts_sharded_ranks_and_passes_a_signal_on(tmp_path):
    arguments = ["train", "digits", f"run_dir={tmp_path}", "shard=true", "--ranks", "2"]
    process = support.start(*support.ONWARD, *arguments, "training.summary_freq=1")
    try:
        support.wait_until(lambda: (tmp_path / "metrics.jsonl").exists(), process)
        support.wait_until(lambda: (tmp_path / "metrics.jsonl").stat().st_size, process)
        process.send_signal(signal.SIGUSR1)
        output = process.communicate(timeout=120)[0]
    finally:
        process.terminate()
    assert process.returncode == 128 + signal.SIGUSR1, output
    assert output.count("on 2 ranks") == output.count("Interrupted by SIGUSR1") == 1
    assert "Traceback" not in output
    assert support.checkpoint_steps(tmp_path) == [support.read_log(tmp_path)[-1]["step"]]
    assert (support.checkpoint_path(tmp_path) / "state-00001.safetensors").exists()
