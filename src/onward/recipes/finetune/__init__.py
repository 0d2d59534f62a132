"""Supervised fine-tuning of a Hugging Face causal language model, on the answers only."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from onward import Callback, Data, Job, Run, Trainer, TrainState
from onward.callbacks import PerformanceCallback
from onward.errors import InputError
from onward.recipes.finetune.chat import IGNORED, Chat, Examples, collate
from onward.recipes.finetune.hub import Export, load_pretrained
from onward.recipes.finetune.records import Conversation, read_conversations, split
from onward.recipes.finetune.replies import accepted, context_of, generate
from onward.recipes.language import settings
from onward.recipes.language.sampling import Samples
from onward.text import read_text

MAX_TEMPLATE_BYTES = 2**20


def load_conversations(config: Any) -> tuple[list[Conversation], list[Conversation]]:
    if (path := settings.path(config, "data.path")) is None:
        raise InputError(
            "finetune needs your examples: data.path=FILE.jsonl. To try it on made-up ones, "
            "run: python -m onward.recipes.finetune.example FILE.jsonl"
        )
    if other := settings.path(config, "data.validation_path"):
        return read_conversations(path), read_conversations(other)
    return split(read_conversations(path), settings.number(config, "data.held_out", below=1))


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

    def on_fit_start(self, run: Run) -> None:
        if run.step > 0:
            return
        self.train.dataset.check("training")
        if self.validation is not None:
            self.validation.dataset.check("held-out")
            scores = Trainer(run.state, loss_fn, self.train, run.conf).validate(self.validation)
            run.log({"validation/initial_loss": scores["validation/loss"]})
            if run.rank == 0:
                print(f"Before training: validation/loss {scores['validation/loss']:.4g}")


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    train, held_out = load_conversations(config)
    max_length = settings.whole(config, "data.max_length", least=2)
    dropout = settings.setting(config, "model.dropout", "true or false", lambda v: type(v) is bool)
    template, revision = settings.path(config, "model.template"), config.model.revision

    model, tokenizer = load_pretrained(str(config.model.name), revision and str(revision))
    chat = Chat(tokenizer, read_text(template, max_bytes=MAX_TEMPLATE_BYTES) if template else None)
    # The exported model should stop where it has learned to.
    own = model.generation_config.eos_token_id
    stops = chat.stop_tokens | ({own} if isinstance(own, int) else set(own or ()))
    model.generation_config.eos_token_id = sorted(stops)
    model = place(model).train()
    for part in model.children():  # The Trainer leaves the modes of a model's parts alone.
        part.train(dropout)

    max_length = min(max_length, context_of(model) or max_length)
    data = Data(Examples(train, chat, max_length), collate_fn=collate)
    validation = (
        Data(Examples(held_out, chat, max_length), collate_fn=collate) if held_out else None
    )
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
        BeforeTraining(data, validation),
        settings.cosine(config),
        PerformanceCallback(unit="tokens", warmup=1),
        Export(tokenizer),
        Samples(job, config, prompt=next(short, "")),
    ]
    return job
