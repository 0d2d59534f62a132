"""Supervised fine-tuning of a Hugging Face causal language model, on the answers only."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch import Tensor, nn

from onward import Callback, Data, Job, Run, Trainer, TrainState
from onward.callbacks import PerformanceCallback
from onward.errors import InputError
from onward.recipes.finetune import lora
from onward.recipes.finetune.chat import IGNORED, Chat
from onward.recipes.finetune.conversations import Conversation, read_conversations, split
from onward.recipes.finetune.dataset import Examples, collate
from onward.recipes.finetune.hub import Export, load_pretrained
from onward.recipes.finetune.replies import accepted, context_of, generate
from onward.recipes.language import settings
from onward.recipes.language.console import printable
from onward.recipes.language.sampling import Samples
from onward.text import read_text

MAX_TEMPLATE_BYTES = 2**20
DATE = "2026-01-01"
"""A template that prints today's date would make the run depend on the day of each start."""


def load_conversations(config: Any) -> tuple[list[Conversation], list[Conversation], list[str]]:
    """Those to train on, those held out, and notes on what else their files hold."""
    if (path := settings.path(config, "data.path")) is None:
        raise InputError(
            "finetune needs your examples: data.path=FILE.jsonl. To try it on Python's own "
            "docstrings, run: python -m onward.recipes.finetune.docstrings FILE.jsonl"
        )
    ignored = OmegaConf.select(config, "data.ignore_keys") or OmegaConf.create([])
    read = partial(
        read_conversations,
        ignore_keys=[*map(str, ignored if OmegaConf.is_list(ignored) else [ignored])],
        skip_bad=bool(settings.flag(config, "data.skip_bad")),
        lenient="ignore_keys" not in config.data,  # The runs of such a config must still open.
    )
    conversations, notes = read(path)
    if other := settings.path(config, "data.validation_path"):
        held_out, more_notes = read(other)
        return conversations, held_out, notes + more_notes
    return *split(conversations, settings.number(config, "data.held_out", below=1)), notes


def load_model(config: Any, *, frozen: bool) -> tuple[Any, Chat]:
    dtype = settings.choice(config, "lora.base_dtype", "float32", "bfloat16") if frozen else None
    template, day = settings.path(config, "model.template"), settings.text(config, "model.date")
    try:
        date = datetime.fromisoformat(day or DATE)
    except ValueError:
        raise InputError(f"model.date must be a date such as {DATE}, not {day!r}.") from None
    name, revision = str(config.model.name), settings.text(config, "model.revision")
    model, tokenizer = load_pretrained(name, revision, getattr(torch, dtype or "float32"))
    stops = model.generation_config.eos_token_id
    chat = Chat(
        tokenizer,
        read_text(template, max_bytes=MAX_TEMPLATE_BYTES) if template else None,
        [stops] if isinstance(stops, int) else stops or (),
        date=date,
        thinking=settings.flag(config, "model.thinking"),
    )
    # The exported model should stop where it has learned to.
    model.generation_config.eos_token_id = sorted(chat.stop_tokens)
    return model, chat


def loss_fn(model: Any, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
    tokens, targets = batch[0][:, :-1], batch[1][:, 1:]
    counted = targets != IGNORED
    # Logits are the largest tensor by far, so ask only for the columns that have an answer.
    needed = counted.any(0)
    needed[-1] = True
    fewer = accepted(model, logits_to_keep=needed.nonzero()[:, 0])
    logits = model(tokens, use_cache=False, **fewer).logits
    targets = targets[:, needed] if fewer else targets
    total = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    # With the tokens as the weight, a step's loss is their mean however it is cut into batches.
    weight = counted.sum()
    return {"loss": total / weight.clamp(min=1), "weight": weight}


@dataclass
class BeforeTraining(Callback):
    """Checks every example, and logs the held-out loss that training has to beat."""

    train: Data
    validation: Data | None
    notes: list[str]

    def on_fit_start(self, run: Run) -> None:
        if run.step > 0:
            return
        if run.rank == 0 and self.notes:
            print(printable("\n".join(self.notes)))
        self.train.dataset.check("training")
        if self.validation is not None:
            self.validation.dataset.check("held-out")
            scores = Trainer(run.state, loss_fn, self.train, run.conf).validate(self.validation)
            run.log({"validation/initial_loss": scores["validation/loss"]})
            if run.rank == 0:
                print(f"Before training: validation/loss {scores['validation/loss']:.4g}")


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    train, held_out, notes = load_conversations(config)
    max_length = settings.whole(config, "data.max_length", least=2)
    dropout = settings.setting(config, "model.dropout", "true or false", lambda v: type(v) is bool)
    with_lora = OmegaConf.select(config, "lora.rank") is not None

    model, chat = load_model(config, frozen=with_lora)
    adapter = lora.add_adapter(config, model) if with_lora else None
    model = place(model).train()
    for part in model.children():  # The Trainer leaves the modes of a model's parts alone.
        part.train(dropout)
    lora.turn_dropout_on(model)

    max_length = min(max_length, context_of(model) or max_length)
    skip_bad = bool(settings.flag(config, "data.skip_bad"))
    examples = partial(Examples, chat=chat, max_length=max_length, skip_bad=skip_bad)
    data = Data(examples(train), collate_fn=collate)
    validation = Data(examples(held_out), collate_fn=collate) if held_out else None
    job = Job(
        TrainState(model, settings.adamw(config, model)),
        loss_fn,
        data,
        validation=validation,
        generate=partial(generate, model, chat),
    )
    # A question that is too long to answer is no reason to fail a run.
    questions = (m.content for c in held_out + train for m in c.messages if m.role == "user")
    short = (q for q in questions if len(chat.ask(q)) < max_length)
    job.callbacks = [
        BeforeTraining(data, validation, notes),
        settings.cosine(config),
        PerformanceCallback(unit="tokens", warmup=1),
        Export(chat.tokenizer, adapter),
        Samples(job, config, prompt=next(short, "")),
    ]
    return job
