import ast
import json
import shutil
from itertools import islice

import pytest
import ranks
import support
import torch
import yaml
from omegaconf import OmegaConf
from peft import PeftModel
from safetensors.torch import load_file
from text_support import BRIEF, build, results, texts, train_straight_and_resumed, write_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from onward import recipes
from onward.errors import InputError, OnwardWarning
from onward.generation import Request, stream
from onward.recipes import finetune
from onward.recipes.finetune import docstrings, example
from onward.yaml_jobs.saved_run import load_run

KINDS = pytest.mark.parametrize("kind", ["llama", "gpt2"])
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "two apples"},
    {"role": "assistant", "content": "two apples, café 🙂"},
    {"role": "user", "content": "And pears?"},
    {"role": "assistant", "content": "Five."},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    example.write(folder / "orders.jsonl", 40)
    for kind in ("llama", "gpt2"):
        write_model(folder / kind, kind)
    return folder


def options(folder, kind="llama"):
    return [
        f"model.name={folder / kind}",
        f"data.path={folder / 'orders.jsonl'}",
        "sampling.max_tokens=6",
    ]


def build_on(folder, path, records, *more, kind="llama"):
    path = path / "own.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return build(
        "finetune",
        *options(folder, kind),
        f"data.path={path}",
        "data.held_out=0",
        "training.best_metric=null",
        *more,
    )


def learned(job, index=0):
    """The example's text, and that of its answers."""
    tokens, labels = job.data.dataset[index]
    decode = job.data.dataset.chat.tokenizer.decode
    return decode(tokens), decode(labels[labels != -100])


@pytest.mark.parametrize(("kind", "end"), [("llama", "<|end|>"), ("gpt2", "<|eos|>")])
def test_the_labels_are_the_answers_with_the_token_that_ends_them(folder, tmp_path, kind, end):
    muted = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
    records = [
        {"messages": TALK},
        {"messages": muted},
        {"prompt": TALK[:4], "completion": TALK[4:]},
    ]
    job, _ = build_on(folder, tmp_path, records, kind=kind)
    whole = job.data.dataset.chat.tokenizer.apply_chat_template(TALK, tokenize=False)
    assert learned(job, 0) == (whole, f"two apples, café 🙂{end}Five.{end}")
    assert learned(job, 1) == learned(job, 2) == (whole, f"Five.{end}")


def test_control_tokens_in_the_data_stay_text(folder, tmp_path):
    job, _ = build_on(
        folder, tmp_path, [{"prompt": "<|start|>a", "completion": "b<|end|> c<|eos|>"}]
    )
    assert [token for token in job.data.dataset[0][0].tolist() if token < 3] == [1, 2, 1, 2]
    assert learned(job)[1] == "b<|end|> c<|eos|><|end|>"


@KINDS
def test_the_loss_is_transformers_own_weighted_by_tokens(folder, kind):
    job, trainer = build("finetune", *options(folder, kind), "data.held_out=0.5")
    reference, total, count = AutoModelForCausalLM.from_pretrained(folder / kind), 0, 0
    for index in range(len(job.validation.dataset)):
        tokens, labels = job.validation.dataset[index]
        total += reference(tokens[None], labels=labels[None]).loss.item() * int((labels >= 0).sum())
        count += int((labels >= 0).sum())
    assert trainer.validate()["validation/loss"] == pytest.approx(total / count, rel=1e-5)


@KINDS
def test_1x8_and_4x2_give_the_same_update(folder, tmp_path, kind):
    records = [{"prompt": "Send" * (9 - n), "completion": "two pears " * n} for n in range(1, 9)]
    found = []
    for size, batches in ((8, 1), (2, 4), (1, 8)):
        cut = [f"training.batch_size={size}", f"training.grad_agg_freq={batches}"]
        cut += ["training.max_steps=1", "training.grad_clip_max_norm=null"]
        job, trainer = build_on(folder, tmp_path, records, *cut, kind=kind)
        trainer.fit()
        # After one step, Adam's first moment is a tenth of the gradient.
        found.append([state["exp_avg"] for state in job.state.optimizer.state.values()])
    assert max(moment.abs().max() for moment in found[0]) > 1e-2
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=1e-4, atol=1e-6)


@KINDS
def test_held_out_loss_falls_and_the_export_answers_as_the_run_does(folder, tmp_path, kind):
    run, more = tmp_path / "run", ["training.max_steps=40", "optimizer.lr=1e-2"]
    job, trainer = build("finetune", *options(folder, kind), *more, f"run_dir={run}")
    before = trainer.validate()["validation/loss"]
    metrics = trainer.fit().metrics
    assert metrics["validation/initial_loss"] == before
    assert metrics["validation/loss"] < before / 2

    model = AutoModelForCausalLM.from_pretrained(run / "results" / "model")
    tokenizer = AutoTokenizer.from_pretrained(run / "results" / "model")
    support.assert_same_tensors(model.state_dict(), job.state.model.state_dict())
    prompts = [
        "Send two figs to Oslo on Monday.",
        "Hi",
        "We need five limes in Lima by Friday, please.",
    ]
    requests = [
        Request(i, prompt, max_tokens=limit, temperature=0)
        for i, (prompt, limit) in enumerate(zip(prompts, (1, 40, 40), strict=True))
    ]
    last = {chunk.id: chunk for chunk in stream(job, requests)}
    for request, text in zip(requests, texts(job, requests), strict=True):
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": request.prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
        length = asked["input_ids"].shape[1]
        new = model.generate(**asked, max_new_tokens=request.max_tokens, do_sample=False)[
            0, length:
        ]
        assert text == tokenizer.decode(new, skip_special_tokens=True)
        usage = last[request.id].usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (length, len(new))
    assert (last[0].finish_reason, last[2].finish_reason) == ("length", "stop")


def test_a_stream_never_splits_a_character(folder, tmp_path):
    more = ["training.max_steps=40", "optimizer.lr=1e-2"]
    job, trainer = build_on(folder, tmp_path, [{"prompt": "Hi", "completion": "é 🙂 好"}], *more)
    trainer.fit()
    chunks = [chunk.text for chunk in stream(job, [Request(0, "Hi", temperature=0)])]
    assert chunks == ["", "é", " ", "", "", "", "🙂", " ", "", "", "好", ""]


def test_generation_ends_at_the_models_context(folder):
    job, _ = build("finetune", *options(folder, "gpt2"))
    requests = [Request(0, "?" * 100, temperature=0), Request(1, "?", max_tokens=40, temperature=0)]
    last = {chunk.id: chunk for chunk in stream(job, requests)}
    assert last[0].usage.prompt_tokens + last[0].usage.completion_tokens == 128
    assert texts(job, requests) == texts(job, requests, batch_size=1)
    with pytest.raises(InputError, match="reads only 128"):
        texts(job, [Request(0, "?" * 128)])


def test_a_resumed_run_equals_a_straight_one(folder, tmp_path):
    straight, resumed = train_straight_and_resumed(
        tmp_path, "finetune", *options(folder, "gpt2"), "model.dropout=true"
    )
    support.assert_same_run(resumed, straight)
    assert "results/model/model.safetensors" in results(straight)
    assert results(resumed) == results(straight)


def test_copies_of_an_example_stay_on_one_side_whatever_the_seed(folder, tmp_path):
    records = [{"prompt": f"q{n % 10}", "completion": "a"} for n in range(50)]
    sides = []
    for seed in (0, 1):
        job, _ = build_on(folder, tmp_path, records, "data.held_out=0.3", f"training.seed={seed}")
        sides.append([set(data.dataset.conversations) for data in (job.data, job.validation)])
    assert sides[0] == sides[1]
    assert [len(side) for side in sides[0]] == [7, 3]


def test_long_examples_are_cut_with_a_warning(folder, tmp_path):
    records = [{"prompt": "?" * 40, "completion": "a"}, {"prompt": "a", "completion": "?" * 40}]
    more = [*BRIEF, "data.max_length=20", "training.batch_size=1"]
    with pytest.warns(OnwardWarning, match="2 of 2 training .* 1 of them lose .*own.jsonl, line 1"):
        assert build_on(folder, tmp_path, records, *more)[1].fit().metrics["train/loss"] > 0
    with pytest.raises(InputError, match="No training example has any of its answer"):
        build_on(folder, tmp_path, records[:1], *more)[1].fit()


def test_a_template_of_ones_own_is_used_and_its_refusals_are_named(folder, tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}"
        "{{ m.content + (eos_token if m.role == 'assistant' else ' ->') }}{% endfor %}"
    )
    records = [{"prompt": "a", "completion": " b"}, {"messages": TALK}]
    template = f"model.template={tmp_path / 'own.jinja'}"
    job, _ = build_on(folder, tmp_path, records[:1], template)
    assert learned(job) == ("a -> b<|eos|>", " b<|eos|>")
    with pytest.raises(InputError, match="own.jsonl, line 2: .*no system"):
        build_on(folder, tmp_path, records, template)[1].fit()


@pytest.mark.parametrize("fault", ["pickle", "named pickle", "code", "no tokenizer", "torn"])
def test_only_safetensors_are_loaded_and_no_code_is_run(folder, tmp_path, fault):
    model = shutil.copytree(folder / "llama", tmp_path / "llama")
    config, weights = json.loads((model / "config.json").read_text()), model / "model.safetensors"
    if fault == "pickle":
        torch.save(load_file(weights), model / "pytorch_model.bin")
        weights.unlink()
    elif fault == "named pickle":
        torch.save(load_file(weights), model / "adapter_model.bin")
        config["transformers_weights"] = "adapter_model.bin"
    elif fault == "code":
        (model / "own.py").write_text("raise SystemExit('the code ran')")
        config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    elif fault == "torn":
        weights.write_bytes(weights.read_bytes()[:-9])
    else:
        for path in model.glob("tokenizer*"):
            path.unlink()
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="Could not load the model|has no tokenizer"):
        build("finetune", *options(folder), f"model.name={model}")


LORA = ["lora.rank=2", "lora.dropout=0.1", "optimizer.lr=1e-2"]


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", []),
        ("gpt2", []),
        ("llama", ["lora.modules=[q_proj,v_proj]", "lora.base_dtype=bfloat16"]),
    ],
)
def test_lora_ends_with_an_adapter_that_peft_loads(folder, tmp_path, kind, more):
    run, more = tmp_path / "run", [*LORA, *more, "training.max_steps=20"]
    job, trainer = build("finetune", *options(folder, kind), *more, f"run_dir={run}")
    metrics = trainer.fit().metrics
    assert metrics["validation/loss"] < metrics["validation/initial_loss"] - 0.1

    trained = job.state.model.eval()
    base = AutoModelForCausalLM.from_pretrained(folder / kind, dtype=trained.dtype)
    tokens = job.data.dataset[0][0][None]
    before = base(tokens).logits
    loaded = PeftModel.from_pretrained(base, run / "results" / "adapter")
    assert torch.equal(loaded(tokens).logits, trained(tokens).logits)
    with loaded.disable_adapter():
        assert torch.equal(loaded(tokens).logits, before)
    assert AutoTokenizer.from_pretrained(run / "results" / "adapter").chat_template

    saved = load_file(run / "checkpoints" / "step-000000020" / "model.safetensors")
    assert saved and all("lora_" in name for name in saved)
    again, _ = load_run(run)
    requests = [Request(0, "Hi", max_tokens=8, temperature=0)]
    assert texts(again, requests) == texts(job, requests)


def test_a_lora_run_resumes_exactly_and_its_dropout_is_on(folder, tmp_path):
    straight, resumed = train_straight_and_resumed(tmp_path, "finetune", *options(folder), *LORA)
    support.assert_same_run(resumed, straight)
    assert results(resumed) == results(straight)
    without = tmp_path / "without"
    more = [*BRIEF, *LORA, "lora.dropout=0", f"run_dir={without}"]
    build("finetune", *options(folder), *more)[1].fit()
    name = "results/adapter/adapter_model.safetensors"
    assert results(without)[name] != results(straight)[name]


def test_sharded_ranks_write_the_adapter_that_one_process_does(folder, tmp_path):
    def train(name, *more):
        more = [*BRIEF, *LORA, "lora.dropout=0", *more, f"run_dir={tmp_path / name}"]
        build("finetune", *options(folder), *more)[1].fit()

    ranks.results(2, lambda rank: train("two", "shard=true"))
    train("one")
    file = "results/adapter/adapter_model.safetensors"
    one, two = (load_file(tmp_path / name / file) for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.rank=0", "lora.rank"),
        ("lora.modules=[q_proj,v_prj]", "no 'v_prj'. Did you mean 'v_proj'"),
        ("lora.modules=[mlp]", "lora.modules: .*LlamaMLP is not supported"),
        ("lora.base_dtype=int8", "float32 or bfloat16"),
        ("model.date=tomorrow", "model.date must be a date"),
        ("model.thinking=maybe", "model.thinking must be true or false"),
    ],
)
def test_a_bad_setting_is_named(folder, override, message):
    with pytest.raises(InputError, match=message):
        build("finetune", *options(folder), *LORA, override)


def test_a_config_without_the_newer_keys_builds_the_same_examples(folder, tmp_path):
    config = yaml.safe_load(recipes.bundled()["finetune"].read_text())
    del config["lora"], config["model"]["date"], config["model"]["thinking"]
    del config["data"]["ignore_keys"], config["data"]["skip_bad"]
    (tmp_path / "older.yaml").write_text(yaml.safe_dump(config))
    old, _ = build(str(tmp_path / "older.yaml"), *options(folder))
    assert learned(old) == learned(build("finetune", *options(folder))[0])


def test_the_recipe_builds_from_its_own_file_alone(folder):
    config = OmegaConf.load(recipes.bundled()["finetune"])
    config.data.path, config.model.name = str(folder / "orders.jsonl"), str(folder / "llama")
    job = finetune.build(config, lambda model: model)
    assert learned(job) == learned(build("finetune", *options(folder))[0])


def test_the_docstrings_are_those_of_real_functions():
    records = [*islice(docstrings.records(), 20)]
    assert len({record["output"] for record in records}) == 20
    for record in records:
        assert ast.get_docstring(ast.parse(record["input"]).body[0]) is None


def test_without_data_it_says_how_to_get_some():
    with pytest.raises(InputError, match="data.path=FILE.jsonl"):
        build("finetune")
