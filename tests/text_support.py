"""What the tests of the text recipes share: small data, small models, and in-process runs."""

import random

import pytest
import torch

from onward import Callback
from onward.generation import stream
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

SMALL = [
    "model.layers=1",
    "model.heads=2",
    "model.width=32",
    "model.context=16",
    "sampling.max_tokens=20",
    "schedule.warmup_steps=2",
]
BRIEF = [
    "training.max_steps=6",
    "training.rec_results_freq=2",
    "training.save_network_freq=2",
    "training.summary_freq=3",
]
CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "{{ '<|start|>' + m.role + '\\n' + m.content + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)


def write_text(path, lines=60):
    choose = random.Random(0).choice
    words = ["the cat", "a dog", "my café", "one bird"], ["sat", "ran", "sang"]
    text = "".join(f"{choose(words[0])} {choose(words[1])}.\n" for _ in range(lines))
    path.write_bytes(text.encode())
    return path


def write_model(folder, kind="llama"):
    """A random model with a byte-level tokenizer. "llama" has a chat template, and "gpt2" none."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = (
        "user\nassistant\nSend two apples to Oslo on Monday. We need five pears in Lima, please."
    )
    backend.train_from_iterator([words], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eos|>")
    shape = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
    shape |= {"max_position_embeddings": 128, "initializer_range": 0.2}
    if kind == "llama":
        tokenizer.chat_template = CHAT_TEMPLATE
        config = transformers.LlamaConfig(**shape, intermediate_size=64, tie_word_embeddings=True)
    else:
        config = transformers.GPT2Config(**shape)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def build(recipe, *overrides):
    config = compose(recipe, ["run_dir=null", *overrides])
    job = build_job(config)
    return job, make_trainer(job, config)


class Crash(Callback):
    def on_step_end(self, run):
        if run.step == 5:
            raise ZeroDivisionError


def train_straight_and_resumed(folder, recipe, *overrides):
    """Two run folders. The second run failed in step 5, and went on from step 4."""
    straight, resumed = folder / "straight", folder / "resumed"
    build(recipe, *BRIEF, *overrides, f"run_dir={straight}")[1].fit()
    again = [*BRIEF, *overrides, f"run_dir={resumed}"]
    with pytest.raises(ZeroDivisionError):
        build(recipe, *again, "callbacks=[{_target_:text_support.Crash}]")[1].fit()
    build(recipe, *again)[1].fit()
    return straight, resumed


def results(run_dir):
    files = (path for path in (run_dir / "results").rglob("*") if path.is_file())
    return {path.relative_to(run_dir).as_posix(): path.read_bytes() for path in files}


def texts(job, requests, batch_size=8):
    found = {request.id: "" for request in requests}
    for chunk in stream(job, requests, batch_size):
        found[chunk.id] += chunk.text
    return list(found.values())
