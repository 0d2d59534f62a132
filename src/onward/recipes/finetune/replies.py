"""Answering a batch of prompts, a token at a time."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.generation import Chunk, Request
from onward.recipes.finetune.chat import Chat
from onward.recipes.language.sampling import Draft, token_by_token


def context_of(model: Any) -> int | None:
    """The most tokens that the model reads, if it has such a limit."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def accepted(model: Any, **options: Any) -> dict[str, Any]:
    """Those of the options that this architecture's `forward` names."""
    known = inspect.signature(model.forward).parameters
    return {name: value for name, value in options.items() if name in known}


class _Decoder:
    """The next logits of a shrinking batch, with the keys and values of earlier tokens kept."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # transformers has renamed it. A model with neither name reads all tokens every time.
        self._cache_name = next(iter(accepted(model, cache=None, past_key_values=None)), None)
        self._cache: Any = None
        self._rows: dict[Draft, int] = {}
        self._mask = torch.empty(0)

    def __call__(self, drafts: Sequence[Draft]) -> Tensor:
        device = self._model.device
        if self._cache is None:
            rows = [torch.tensor(draft.prompt + draft.new) for draft in drafts]
            padded = pad_sequence(rows, True, -1, padding_side="left").to(device)
            tokens, self._mask = padded.clamp(min=0), (padded >= 0).long()
        else:
            if len(drafts) < len(self._rows):
                kept = torch.tensor([self._rows[draft] for draft in drafts], device=device)
                self._cache.reorder_cache(kept)
                self._mask = self._mask[kept]
            tokens = torch.tensor([draft.new[-1:] for draft in drafts], device=device)
            self._mask = torch.cat([self._mask, torch.ones_like(tokens)], 1)
        self._rows = {draft: row for row, draft in enumerate(drafts)}
        options = accepted(
            self._model,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            use_cache=self._cache_name is not None,
            logits_to_keep=1,
        )
        if self._cache_name is not None:
            options[self._cache_name] = self._cache
        output = self._model(tokens, **options)
        self._cache = self._cache_name and getattr(output, self._cache_name, None)
        logits: Tensor = output.logits[:, -1]
        return logits


def generate(model: Any, chat: Chat, requests: Sequence[Request]) -> Iterator[Chunk]:
    """Each prompt is a user's message. Its tokens include the template's."""
    drafts = [Draft(request, chat.ask(request.prompt), context_of(model)) for request in requests]
    stop_tokens = set(model.generation_config.eos_token_id)
    shown = dict.fromkeys(drafts, 0)

    def new_text(draft: Draft) -> str:
        stopped = draft.new[-1] in stop_tokens
        text = chat.decode(draft.new[:-1] if stopped else draft.new)
        if draft.room and not stopped:  # A token may end in the middle of a character.
            text = text.rstrip("\ufffd")
        new = text[shown[draft] :]
        shown[draft] += len(new)
        return new

    for chunk in token_by_token(drafts, _Decoder(model), new_text, stop_tokens):
        yield replace(chunk, is_reply=True)
