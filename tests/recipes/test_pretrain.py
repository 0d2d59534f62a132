import json
import math
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forked
import numpy as np
import pytest
import support
import torch
import torch.nn.functional as F
from text_support import build, write_model, write_text
from transformers import AutoTokenizer

from onward.data import write_tokens
from onward.errors import InputError, OnwardError, OnwardWarning
from onward.recipes.pretrain import cache
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

SMALL = [
    "model.layers=1",
    "model.heads=2",
    "model.width=32",
    "model.context=32",
    "schedule.warmup_steps=4",
    "training.batch_size=4",
    "training.max_steps=12",
    "training.summary_freq=1",
    "training.rec_results_freq=4",
    "training.save_network_freq=3",
    "training.save_in_background=false",
    "training.grad_agg_schedule={5: 2}",
]
COOL_DOWN = ["training.max_steps=20", "schedule.cooldown_steps=8", "data.sources.manual.weight=9"]

# At the step that its environment names, this kills the whole job, with its workers.
KILLER = """
import os, signal
from onward import Callback

if "KILL_AT" in os.environ:
    os.setpgrp()  # The kill is for the job and its workers, and not for what started them.

class Kill(Callback):
    def on_step_end(self, run):
        if run.step == int(os.environ.get("KILL_AT", -1)):
            os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def three(tokenizer):
    """The default sources' names, for a text, JSON Lines and token files."""
    choose = random.Random(0).randrange
    write_text(Path("plays.txt"), 400)
    write_lines("code.jsonl", ["x = f(x)\n" * choose(1, 9) for _ in range(150)])
    Path("manual.txt").write_text("".join(f"Send {n} apples.\n" for n in range(20)))
    write_tokens("manual.txt", "manual", tokenizer, split="line")
    return [
        *SMALL,
        f"data.tokenizer={tokenizer}",
        "data.sources.plays.path=plays.txt",
        "data.sources.plays.split=line",
        "data.sources.code.path=code.jsonl",
        "data.sources.manual.path=manual",
    ]


def write_lines(path, texts, field="text"):
    Path(path).write_text("".join(json.dumps({field: text}) + "\n" for text in texts))


def only(**sources):
    entries = ", ".join(f"{name}: {{{keys}}}" for name, keys in sources.items())
    return [*SMALL, "~data.sources", f"+data.sources={{{entries}}}"]


def documents_in(rows):
    """Each one's tokens. The padding has no labels, and nor has a piece of one token."""
    for row in rows:
        for number in row["seq_idx"].unique():
            if (row["labels"][row["seq_idx"] == number] != -100).any():
                yield row["input_ids"][row["seq_idx"] == number].tolist()


def train(recipe, *overrides):
    config = compose(recipe, overrides)
    return make_trainer(build_job(config), config).fit()


def kill_at(step, *arguments):
    Path("killer.py").write_text(KILLER)
    callback = "callbacks=[{_target_: killer.Kill}]"
    environment = os.environ | {"KILL_AT": str(step)}
    forked.onward("train", *arguments, callback, env=environment, code=-signal.SIGKILL)


def test_a_run_and_its_cool_down_end_with_the_same_bits_through_kills(three):
    three.append("model.dropout=0.1")
    killed = ["pretrain", *three, "run_dir=killed"]
    kill_at(8, *killed, "training.num_workers=2")  # This start tokenizes, and the others don't.
    assert support.checkpoint_steps("killed") == [3, 6]
    train(*killed)
    train("pretrain", *three, "run_dir=straight")
    support.assert_same_run("killed", "straight")

    fork = ["killed", "run_dir=killed_cooled", "fork_from=killed", *COOL_DOWN]
    kill_at(17, *fork)
    printed = forked.onward("train", *fork, "training.num_workers=1")
    assert "Resuming at step 15" in printed
    train("straight", "run_dir=cooled", "fork_from=straight", *COOL_DOWN)
    support.assert_same_run("killed_cooled", "cooled")

    log = support.read_log("cooled")
    factors = [1 / 4, 2 / 4, 3 / 4, *[1] * 9, *(n / 8 for n in range(8, 0, -1))]
    assert [line["train/lr"] for line in log] == pytest.approx([3e-3 * f for f in factors])
    assert [line["data/examples"] for line in log] == [*np.cumsum([4] * 5 + [8] * 15)]
    before, after = (log[step - 1]["data/manual/examples"] for step in (12, 20))
    assert before == pytest.approx(76 / 10, abs=2) and after - before == pytest.approx(32, abs=2)


def test_the_loss_falls_on_both_validation_sets(three):
    trainer = build("pretrain", *three, "training.max_steps=60", "optimizer.lr=2e-2")[1]
    before, after = trainer.validate(), trainer.fit().metrics
    assert before.keys() == {"validation/plays/loss", "validation/code/loss"}
    for key, loss in before.items():
        assert loss == pytest.approx(math.log(318), rel=0.05) and after[key] < loss / 3


def test_the_loss_is_the_mean_over_the_tokens_of_documents_taken_alone(tokenizer):
    texts = write_text(Path("lines.txt"), 30).read_text("utf-8").splitlines()
    sources = only(a="path: lines.txt", b="path: lines.txt, split: line, held_out: 1")
    job, trainer = build("pretrain", *sources, f"data.tokenizer={tokenizer}")
    model, encode, losses = job.state.model, AutoTokenizer.from_pretrained(tokenizer).encode, []
    for weight in model.parameters():  # Larger, so that every input shows in the output.
        torch.nn.init.normal_(weight, std=0.3)
    for text in texts:
        tokens = torch.tensor([*encode(text), 0])
        logits = model(tokens[None, :-1]).logits[0]
        losses += F.cross_entropy(logits, tokens[1:], reduction="none").tolist()
    assert [*job.data.sources] == ["a"] and len(job.validation["b"]) < len(texts)
    assert trainer.validate()["validation/b/loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_each_document_is_either_trained_on_or_held_out(tokenizer):
    texts = [f"Send {n} apples{'!' * (n % 7)}" for n in range(100)]
    for part in (0, 1):
        write_lines(f"part{part}.jsonl", texts[part::2], "body")
    sources = only(web="path: 'part*.jsonl', field: body, held_out: 0.2")
    job, _ = build("pretrain", *sources, f"data.tokenizer={tokenizer}")
    trained, held_out = job.data.sources["web"], job.validation["web"]
    assert len(held_out) == pytest.approx(len(trained) / 4, abs=2)
    decode = AutoTokenizer.from_pretrained(tokenizer).decode
    found = map(decode, [*documents_in(trained), *documents_in(held_out)])
    assert sorted(found) == sorted(f"{text}<|eos|>" for text in texts)


def test_the_raw_token_files_of_other_tools():
    np.array([5, 6, 7, 9, 8, 9] * 50, np.uint32).tofile("train.bin")
    job, _ = build("pretrain", *only(a="path: train.bin, dtype: uint32"), "data.end_token=9")
    assert {*map(tuple, documents_in(job.data.sources["a"]))} == {(5, 6, 7, 9), (8, 9)}


def test_the_default_texts_of_python_stay_as_they_were_first_read(monkeypatch):
    from pydoc_data import topics

    Path("library").mkdir()
    Path("library/abc.py").write_text("café = 1\n" * 99, "utf-8")
    monkeypatch.setattr("sysconfig.get_path", lambda name: "library")
    options = [*SMALL, "data.sources.plays=null", "run_dir=run"]
    job, trainer = build("pretrain", *options)
    rows = [*job.data.sources["code"], *job.validation["code"]]
    assert sum(map(len, documents_in(rows))) == 99 * 10 + 1  # A token for each byte, and the end.
    assert len(job.data.sources["manual"]) > 10_000
    trainer.fit()

    Path("library/abc.py").write_text("newer = 2\n" * 99)
    monkeypatch.setattr(topics, "topics", {"assert": "Newer."})
    with pytest.warns(OnwardWarning, match="length changed"):
        assert build("pretrain", *options, "training.max_steps=13")[1].fit().step == 13


def test_a_text_is_tokenized_again_only_if_its_tokens_may_differ(tokenizer, capsys):
    def is_tokenized(keys, *overrides):
        build("pretrain", *only(a=keys), *overrides)
        return "Tokenizing" in capsys.readouterr().err

    Path("texts").mkdir()
    write_text(Path("texts/a.txt"))
    assert is_tokenized("path: texts") and not is_tokenized("path: texts, weight: 2")
    assert not is_tokenized(f"path: {shutil.copytree('texts', 'moved')}", "model.context=16")
    assert is_tokenized("path: texts, split: line")
    assert is_tokenized("path: texts", "data.end_token=3")
    write_text(Path("texts/b.txt"))
    assert is_tokenized("path: texts")

    own = f"data.tokenizer={shutil.copytree(tokenizer, 'own')}"
    assert is_tokenized("path: texts", own) and not is_tokenized("path: texts", own)
    saved = json.loads(Path("own/tokenizer.json").read_text("utf-8"))
    saved["model"]["merges"].pop()
    Path("own/tokenizer.json").write_text(json.dumps(saved))
    assert is_tokenized("path: texts", own)


def test_a_resume_refuses_one_changed_letter_in_a_large_text():
    text = Path("large.txt")
    text.write_text("a cat sat. " * 60_000)  # Above 1 MiB of tokens, which the library samples.
    options = [*only(web="path: large.txt"), "run_dir=run"]
    build("pretrain", *options, "training.max_steps=1")[1].fit()
    before = text.stat()
    text.write_text("a cat sat. " * 7000 + "a rat sat. " + "a cat sat. " * 52_999)
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(OnwardError, match="of the source 'web'"):
        build("pretrain", *options)[1].fit()


def test_a_text_that_changes_while_it_is_tokenized_is_not_kept(monkeypatch):
    def write_and_edit(*arguments, **options):
        write_tokens(*arguments, **options)
        write_text(Path("a.txt"), 61)

    write_text(Path("a.txt"))
    monkeypatch.setattr(cache, "write_tokens", write_and_edit)
    with pytest.raises(InputError, match="data.sources.a: Its text changed"):
        build("pretrain", *only(a="path: a.txt"))
    assert not [*Path("cache/pretrain").glob("[!.]*")]


def test_one_of_several_writers_fills_the_cache_and_a_broken_attempt_leaves_nothing():
    def fail(draft):
        (draft / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("entry", fail)
    writes, together = [], threading.Barrier(4)

    def write(draft):
        writes.append(draft)
        (draft / "whole").touch()

    def read(_):
        together.wait()
        return [path.name for path in cache.cached("entry", write).iterdir()]

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(read, range(4))] == [["whole"]] * 4 and len(writes) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.sources.code.weight=-1", "data.sources.code: weight must be .* at least 0"),
        ("data.sources.code.held_out=5", "data.sources.code: held_out must be a share"),
        ("data.sources.code.held_out=0.9999", "data.sources.code: No row is left"),
        ("+data.sources.code.wieght=2", "data.sources.code: .*Did you mean 'weight'"),
        ("+data.sources.code.field=txt", "data.sources.code: .*line 1: .*Did you mean 'text'"),
        ("data.sources.plays.split=lines", "data.sources.plays: .*Did you mean 'line'"),
        ("data.sources.code.path=absent.jsonl", "data.sources.code: .*no file at absent.jsonl"),
        ("+data.sources.web.weight=1", "data.sources.web: It needs a path"),
        ("+data.sources.web=web.jsonl", "data.sources.web: A source is written as"),
        ("~data.sources", "data.sources needs a source to train on"),
        ("data.tokenizer=./manual", "Could not load the tokenizer.*data.tokenizer"),
        ("data.end_token=320", "data.end_token must be a whole number from 0 to 317"),
        ("model.heads=32", "model.width / model.heads must be even"),
        ("model.context=1", "model.context must be a whole number of at least 2"),
        ("schedule.cooldown_steps=-1", "schedule.cooldown_steps must be a whole number"),
    ],
)
def test_a_bad_setting_is_named(three, override, message):
    with pytest.raises(InputError, match=message):
        build("pretrain", *three, override)


def test_token_files_of_a_larger_tokenizer_are_refused():
    np.save("other.npy", np.array([40_000, 7, 256] * 50, np.uint16))
    with pytest.raises(InputError, match="data.sources.a: .*token 40,000.*data.tokenizer"):
        build("pretrain", *only(a="path: other.npy"))
