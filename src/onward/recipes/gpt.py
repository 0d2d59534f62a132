"""A character-level GPT: a causal transformer that predicts each next character."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from onward import Job, TrainState
from onward.callbacks import PerformanceCallback
from onward.generation import Chunk, Request
from onward.recipes.language import settings
from onward.recipes.language.characters import Alphabet, load_corpus
from onward.recipes.language.sampling import Draft, Samples, token_by_token
from onward.recipes.language.transformer import Block, Shape, embedding

PADDING = -1


class Windows:
    """`context` + 1 tokens from each of `starts`, padded where the text ends."""

    def __init__(self, tokens: Tensor, context: int, starts: range) -> None:
        self.tokens, self.length, self.starts = tokens, context + 1, starts

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Tensor:
        start = self.starts[index]
        window = self.tokens[start : start + self.length].long()
        return F.pad(window, (0, self.length - len(window)), value=PADDING)


class GPT(nn.Module):
    def __init__(self, alphabet: Alphabet, shape: Shape) -> None:
        super().__init__()
        self.alphabet, self.context = alphabet, shape.context
        self.tokens = embedding(len(alphabet), shape.width)
        self.positions = embedding(shape.context, shape.width)
        self.dropout = nn.Dropout(shape.dropout)
        self.blocks = nn.Sequential(*(Block(shape, causal=True) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.dropout(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)  # tied embeddings


def loss_fn(model: nn.Module, windows: Tensor) -> dict[str, Any]:
    logits, targets = model(windows[:, :-1].clamp(min=0)), windows[:, 1:].flatten()
    return {
        "loss": F.cross_entropy(logits.flatten(0, 1), targets, ignore_index=PADDING),
        "weight": (targets != PADDING).sum(),
    }


def generate(model: Any, requests: Sequence[Request]) -> Iterator[Chunk]:
    alphabet, device = model.alphabet, model.alphabet.code_points.device
    opening = max(alphabet.characters.find("\n"), 0)  # Without a prompt, begin a new line.

    def next_logits(drafts: Sequence[Draft]) -> Tensor:
        # The window slides under learned positions, so no keys or values can be kept.
        windows = [torch.tensor(draft.tail(model.context) or [opening]) for draft in drafts]
        # Attention is causal, so padding on the right changes nothing before it.
        logits: Tensor = model(pad_sequence(windows, batch_first=True).to(device))
        return logits[range(len(windows)), [len(window) - 1 for window in windows]]

    drafts = [Draft(r, alphabet.encode(r.prompt, "The prompt").tolist()) for r in requests]
    return token_by_token(drafts, next_logits, lambda draft: alphabet.decode(draft.new[-1:]))


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    shape = Shape.from_config(config)
    context, corpus = shape.context, load_corpus(config, shape.context)
    # Training starts anywhere. Validation's windows adjoin, and predict each character once.
    train = Windows(corpus.tokens, context, range(corpus.cut - context))
    held_out = Windows(
        corpus.tokens, context, range(corpus.cut - 1, len(corpus.tokens) - 1, context)
    )
    model = place(GPT(corpus.alphabet, shape))
    job = Job(
        TrainState(model, settings.adamw(config, model)),
        loss_fn,
        train,
        validation=held_out or None,
        generate=partial(generate, model),
    )
    timing = PerformanceCallback(unit="tokens")
    job.callbacks = [settings.cosine(config), timing, Samples(job, config)]
    return job
