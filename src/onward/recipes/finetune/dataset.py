"""Conversations as a dataset, and its batches."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.errors import InputError, some, warn
from onward.recipes.finetune.chat import IGNORED, Chat
from onward.recipes.finetune.conversations import Conversation
from onward.recipes.language.naming import naming


class Examples:
    """The conversations' rows, tokenised as they are used, so that they need little memory."""

    def __init__(
        self, conversations: list[Conversation], chat: Chat, max_length: int, *, skip_bad: bool
    ) -> None:
        self.conversations, self.chat, self.max_length = conversations, chat, max_length
        self._skip_bad = skip_bad

    @cached_property
    def _usable(self) -> list[tuple[Conversation, list[list[int]]]]:
        """Each conversation with its rows. Found on first use, which generating never makes."""
        usable, problems = [], []
        for conversation in self.conversations:
            try:
                with naming(conversation.origin):
                    rows = self.chat.rows(conversation.messages, self.max_length)
                if self._skip_bad:  # The template may refuse it.
                    self._encode(conversation, rows[-1])
            except InputError as error:
                if not self._skip_bad:
                    raise
                problems.append(error)
            else:
                usable.append((conversation, rows))
        if problems and not usable:
            raise problems[0]
        if problems:
            count = f"{len(problems):,} of {len(self.conversations):,} examples"
            warn(f"{count} are left out. The first is {problems[0]}")
        return usable

    @cached_property
    def _rows(self) -> list[tuple[Conversation, list[int]]]:
        return [(conversation, row) for conversation, rows in self._usable for row in rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens, labels = self._encode(*self._rows[index])
        return torch.tensor(tokens[: self.max_length]), torch.tensor(labels[: self.max_length])

    def _encode(self, conversation: Conversation, row: list[int]) -> tuple[list[int], list[int]]:
        with naming(conversation.origin):
            return self.chat.encode(conversation.messages, row)

    def check(self, name: str) -> None:
        """Fail on a bad example now rather than mid-run, and say what the length limit cuts."""
        cut, lost, total = [], 0, len(self._usable)
        for conversation, rows in self._usable:
            labels = [self._encode(conversation, row)[1] for row in rows]
            answers = sum(message.learned for message in conversation.messages)
            has_every_answer = sum(map(len, rows)) == answers
            if not has_every_answer or any(_has_loss(row[self.max_length :]) for row in labels):
                cut.append(conversation.origin)
            lost += not any(_has_loss(row[: self.max_length]) for row in labels)
        limit = f"{self.max_length} tokens (data.max_length, or the model's own limit)"
        if lost == total:
            raise InputError(f"No {name} example has any of its answer within {limit}.")
        if cut:
            warn(
                f"{len(cut)} of {total} {name} examples are cut to {limit}, and {lost} of them "
                f"lose their whole answer: {some(cut, 3)}."
            )


def _has_loss(labels: list[int]) -> bool:
    return any(label != IGNORED for label in labels)


def collate(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Attention is causal, so padding on the right needs no mask, and any token will do."""
    tokens, labels = map(list, zip(*examples, strict=True))
    return pad_sequence(tokens, True), pad_sequence(labels, True, IGNORED)
