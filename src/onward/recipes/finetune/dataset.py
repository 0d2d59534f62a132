"""Conversations as a dataset, and its batches."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.errors import InputError, some, warn
from onward.recipes.finetune.chat import IGNORED, Chat
from onward.recipes.finetune.conversations import Conversation


class Examples:
    """The conversations' rows, tokenised as they are used, so that they need little memory."""

    def __init__(self, conversations: list[Conversation], chat: Chat, max_length: int) -> None:
        self.conversations, self.chat, self.max_length = conversations, chat, max_length
        self._rows: list[tuple[Conversation, list[int]]] = []
        for conversation in conversations:
            with _naming(conversation):
                self._rows += [(conversation, row) for row in chat.rows(conversation.messages)]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens, labels = self._encode(*self._rows[index])
        return torch.tensor(tokens[: self.max_length]), torch.tensor(labels[: self.max_length])

    def _encode(self, conversation: Conversation, row: list[int]) -> tuple[list[int], list[int]]:
        with _naming(conversation):
            return self.chat.encode(conversation.messages, row)

    def check(self, name: str) -> None:
        """Fail on a bad example now rather than mid-run, and say what the length limit cuts."""
        cut, lost = [], 0
        for conversation, row in self._rows:
            _, labels = self._encode(conversation, row)
            if any(label != IGNORED for label in labels[self.max_length :]):
                cut.append(conversation.origin)
                lost += all(label == IGNORED for label in labels[: self.max_length])
        limit = f"{self.max_length} tokens (data.max_length, or the model's own limit)"
        if lost and lost == len(self):
            raise InputError(f"No {name} example has any of its answer within {limit}.")
        if cut:
            warn(
                f"{len(cut)} of {len(self)} {name} examples are cut to {limit}, and {lost} of them "
                f"lose their whole answer: {some(dict.fromkeys(cut), 3)}."
            )


def collate(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Attention is causal, so padding on the right needs no mask, and any token will do."""
    tokens, labels = map(list, zip(*examples, strict=True))
    return pad_sequence(tokens, True), pad_sequence(labels, True, IGNORED)


@contextmanager
def _naming(conversation: Conversation) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{conversation.origin}: {error}") from None
