from pathlib import Path

import pytest
import support
import torch
import toy


def on_two_ranks(run_dir, kind, last_step=-1):
    script = Path(__file__).with_name("rank_job.py")
    return support.run(
        *support.torchrun(2), script, run_dir, kind, last_step, code=int(last_step > 0)
    )


@pytest.mark.parametrize("kind", ["replicas", "shards"])
def test_ranks_agree_with_one_process(tmp_path, kind):
    on_two_ranks(tmp_path / "ranks", kind)
    toy.job(tmp_path / "single", device="cuda", grad_clip_max_norm=1.0).fit()
    logs = [support.read_log(tmp_path / name) for name in ("ranks", "single")]
    torch.testing.assert_close(*logs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["replicas", "shards"])
def test_ranks_resume_exactly(tmp_path, kind):
    on_two_ranks(tmp_path / "straight", kind)
    assert "Interrupted by SIGTERM at step 7" in on_two_ranks(tmp_path / "resumed", kind, 7)
    on_two_ranks(tmp_path / "resumed", kind)
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_rank_invariant_ranks_have_the_bits_of_one_process(tmp_path):
    on_two_ranks(tmp_path / "ranks", "invariant")
    toy.job(tmp_path / "single", device="cuda", grad_clip_max_norm=1.0, rank_invariant=True).fit()
    assert support.read_log(tmp_path / "ranks") == support.read_log(tmp_path / "single")
