import codecs
import math

import pytest
import support
import torch
import torch.nn.functional as F
from text_support import BRIEF, SMALL, build, results, texts, train_straight_and_resumed, write_text

from onward.errors import CheckpointError, InputError
from onward.generation import Request


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


def sharpened(model):
    """Larger weights, so that every input shows in the output."""
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def test_the_default_is_nanogpts_cpu_setting(tmp_path):
    (tmp_path / "65.txt").write_text("".join(map(chr, range(48, 48 + 65))) * 9)
    job, trainer = build("gpt", f"data.path={tmp_path / '65.txt'}")
    matrices, gains = job.state.optimizer.param_groups
    # Tied embeddings, positions, and 12 width² in each layer; then two norms a layer and one more.
    assert sum(w.numel() for w in matrices["params"]) == (65 + 64) * 128 + 4 * 12 * 128**2
    assert sum(w.numel() for w in gains["params"]) == 9 * 128
    assert (matrices["weight_decay"], gains["weight_decay"]) == (0.1, 0)
    assert (matrices["lr"], matrices["betas"]) == (1e-3, (0.9, 0.99))
    conf = trainer.conf
    assert (conf.max_steps, conf.batch_size, conf.grad_clip_max_norm) == (2000, 12, 1)


def test_the_model_computes_what_torchs_own_transformer_does(text):
    model = sharpened(build("gpt", *SMALL, f"data.path={text}")[0].state.model)
    block = model.blocks[0]
    layer = torch.nn.TransformerEncoderLayer(
        32, 2, 128, dropout=0, activation="gelu", batch_first=True, norm_first=True, bias=False
    )
    layer.self_attn.in_proj_weight, layer.self_attn.out_proj = block.qkv.weight, block.merge
    layer.linear1, layer.linear2 = block.up, block.down
    layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
    tokens = torch.randint(len(model.alphabet), (3, 16))
    future = torch.ones(16, 16, dtype=torch.bool).triu(1)
    hidden = layer(model.tokens(tokens) + model.positions.weight, future)
    torch.testing.assert_close(model(tokens), model.norm(hidden) @ model.tokens.weight.T)


def test_validation_scores_each_held_out_character_once_and_training_sees_none(text):
    job, trainer = build("gpt", *SMALL, f"data.path={text}", "training.batch_size=2")
    model, whole = sharpened(job.state.model), text.read_text("utf-8")
    tokens, cut = torch.tensor([*map(sorted(set(whole)).index, whole)]), int(0.9 * len(whole))
    assert (len(whole) - cut) % 16, "the last window should be short"
    losses = []
    for place in range(cut, len(whole)):
        seen = tokens[cut - 1 + (place - cut) // 16 * 16 : place]
        losses.append(F.cross_entropy(model(seen[None])[0, -1], tokens[place]).item())
    assert trainer.validate()["validation/loss"] == pytest.approx(sum(losses) / len(losses))
    assert job.data[len(job.data) - 1].tolist() == tokens[cut - 17 : cut].tolist()


def test_it_learns_logs_its_pace_and_writes_samples(text, tmp_path):
    run = tmp_path / "run"
    options = ["training.max_steps=120", "training.rec_results_freq=60", "optimizer.lr=1e-2"]
    job, trainer = build("gpt", *SMALL, *options, f"data.path={text}", f"run_dir={run}")
    metrics = trainer.fit().metrics
    assert metrics["validation/loss"] < math.log(len(job.state.model.alphabet)) / 5
    per_window = (
        metrics["performance/train/tokens_per_s"] / metrics["performance/train/examples_per_s"]
    )
    assert per_window == pytest.approx(16)
    assert sorted(results(run)) == [f"results/samples/step-{n:09d}.txt" for n in (60, 120)]
    assert texts(job, [Request(0, "one b", max_tokens=4, temperature=0)]) == ["ird "]


def test_a_resumed_run_equals_a_straight_one(text, tmp_path):
    straight, resumed = train_straight_and_resumed(
        tmp_path, "gpt", *SMALL, f"data.path={text}", "model.dropout=0.1"
    )
    support.assert_same_run(resumed, straight)
    assert results(resumed) == results(straight)


def test_greedy_batches_equal_a_plain_loop_past_the_context(text):
    job, _ = build("gpt", *SMALL, f"data.path={text}")
    model = sharpened(job.state.model)
    prompts, expected = ["a", "the cat sat.\nthe cat sang.\n", "my café"], []
    for prompt in prompts:
        written = prompt
        for _ in range(24):
            seen = torch.tensor([[*map(model.alphabet.characters.index, written[-16:])]])
            written += model.alphabet.characters[model(seen)[0, -1].argmax()]
        expected.append(written[len(prompt) :])
    requests = [Request(i, p, max_tokens=24, temperature=0) for i, p in enumerate(prompts)]
    assert texts(job, requests) == expected


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_file_saved_another_way_gives_the_same_tokens(text, tmp_path, save):
    (tmp_path / "other.txt").write_bytes(save(text.read_text("utf-8")))
    clean, other = (
        build("gpt", *SMALL, f"data.path={p}")[0] for p in (text, tmp_path / "other.txt")
    )
    assert other.state.model.alphabet.characters == clean.state.model.alphabet.characters
    assert torch.equal(other.data.tokens, clean.data.tokens)


def test_an_alphabet_may_be_large(tmp_path):
    written = "".join(map(chr, range(0x4E00, 0x4E00 + 300))) + "🙂"
    (tmp_path / "han.txt").write_text(written, "utf-8")
    job, _ = build("gpt", *SMALL, f"data.path={tmp_path / 'han.txt'}")
    assert job.state.model.alphabet.decode(job.data.tokens.tolist()) == written


def test_weights_keep_their_alphabet(text, tmp_path):
    run, other = tmp_path / "run", tmp_path / "other.txt"
    build("gpt", *SMALL, *BRIEF, f"data.path={text}", f"run_dir={run}")[1].fit()
    going_on = [*SMALL, *BRIEF, f"data.path={other}", f"init_from={run}"]
    other.write_text(text.read_text("utf-8").replace("é", "è"), "utf-8")
    with pytest.raises(CheckpointError, match="'è', 'é'.*data.alphabet_from"):
        build("gpt", *going_on)[1].fit()
    other.write_text("a dog ran.\n" * 9)
    assert build("gpt", *going_on, f"data.alphabet_from={text}")[1].fit().step == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "leaves 0 characters"),
        (b"too short", "lower model.context"),
        (b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("no mark".encode("utf-16-le"), "NUL bytes"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.txt.*{message}"):
        build("gpt", f"data.path={tmp_path / 'bad.txt'}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.heads=3", "multiple of model.heads"),
        ("model.layers=1.5", "model.layers must be a whole number"),
        ("data.held_out=10", "data.held_out must be .* below 1"),
        ("optimizer.betas=0.9", "optimizer.betas must be two numbers"),
        ("sampling.prompt=Zoo", "alphabet lacks: 'Z'"),
    ],
)
def test_a_bad_setting_is_named_before_the_first_step(text, override, message):
    with pytest.raises(InputError, match=message):
        build("gpt", *SMALL, f"data.path={text}", override, "training.rec_results_freq=2000")[
            1
        ].fit()
