"""The three text recipes on two ranks, in one launch, since starting the ranks costs the most."""

import sys
from pathlib import Path

import pytest
import support
import torch
from safetensors.torch import load_file
from text_support import (
    BRIEF,
    SMALL,
    build,
    results,
    train_straight_and_resumed,
    write_model,
    write_text,
)

from onward.recipes.finetune import example


def recipes(folder):
    whole_batches = ["training.batch_size=3", "training.grad_agg_freq=2"]
    text = [*SMALL, *whole_batches, f"data.path={folder / 'text.txt'}"]
    chat = [f"data.path={folder / 'orders.jsonl'}", f"model.name={folder / 'model'}"]
    return {
        "gpt": text,
        "flow": [*text, "flow.steps=4"],
        "finetune": [*chat, *whole_batches, "sampling.max_tokens=4"],
    }


def test_two_ranks_resume_exactly_and_agree_with_one(tmp_path):
    write_text(tmp_path / "text.txt")
    write_model(tmp_path / "model")
    example.write(tmp_path / "orders.jsonl", 40)
    environment = support.importing_from(support.ROOT / "tests")
    support.run(*support.torchrun(2), __file__, tmp_path, env=environment)

    for recipe, overrides in recipes(tmp_path).items():
        straight, resumed = tmp_path / recipe / "straight", tmp_path / recipe / "resumed"
        support.assert_same_run(resumed, straight)
        assert results(resumed) == results(straight)
        alone = build(recipe, *BRIEF, *overrides)[1].fit().metrics["validation/loss"]
        for run in (straight, tmp_path / recipe / "sharded"):
            assert support.read_log(run)[-1]["validation/loss"] == pytest.approx(alone, rel=1e-4)
    exports = [
        load_file(tmp_path / "finetune" / run / "results" / "model" / "model.safetensors")
        for run in ("sharded", "straight")
    ]
    torch.testing.assert_close(*exports, rtol=0, atol=1e-5)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, settings in recipes(root).items():
        train_straight_and_resumed(root / name, name, *settings)
        build(name, *BRIEF, *settings, "shard=true", f"run_dir={root / name / 'sharded'}")[1].fit()
