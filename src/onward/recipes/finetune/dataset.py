"""Conversations as a dataset, and its batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.errors import InputError, some, warn
from onward.recipes.finetune.chat import IGNORED, Chat
from onward.recipes.finetune.conversations import Conversation


class Examples:
    """The conversations' rows, tokenised as they are used, so that they need little memory."""

    def __init__(
        self, conversations: list[Conversation], chat: Chat, max_length: int, *, skip_bad: bool
    ) -> None:
        self.conversations, self.chat, self.max_length = conversations, chat, max_length
        self._skip_bad = skip_bad

    @cached_property
    def _rows(self) -> list[tuple[Conversation, list[int]]]:
        """Found on first use, which `onward generate` never makes."""
        rows, problems = [], []
        for conversation in self.conversations:
            try:
                with _naming(conversation):
                    groups = self.chat.rows(conversation.messages, self.max_length)
                    if self._skip_bad:  # The template may refuse it.
                        self.chat.encode(conversation.messages, groups[-1])
            except InputError as error:
                if not self._skip_bad:
                    raise
                problems.append(error)
            else:
                rows += [(conversation, group) for group in groups]
        if problems and not rows:
            raise problems[0]
        if problems:
            count = f"{len(problems):,} of {len(self.conversations):,} examples"
            warn(f"{count} are left out. The first is {problems[0]}")
        return rows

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
        cut, lost, total = [], 0, 0
        for _, rows in groupby(self._rows, lambda row: id(row[0])):
            answers, has_loss, is_cut = 0, False, False
            for conversation, row in rows:
                _, labels = self._encode(conversation, row)
                answers += len(row)
                has_loss |= any(label != IGNORED for label in labels[: self.max_length])
                is_cut |= any(label != IGNORED for label in labels[self.max_length :])
            if is_cut or answers < sum(message.learned for message in conversation.messages):
                cut.append(conversation.origin)
            lost, total = lost + (not has_loss), total + 1
        limit = f"{self.max_length} tokens (data.max_length, or the model's own limit)"
        if lost == total:
            raise InputError(f"No {name} example has any of its answer within {limit}.")
        if cut:
            warn(
                f"{len(cut)} of {total} {name} examples are cut to {limit}, and {lost} of them "
                f"lose their whole answer: {some(cut, 3)}."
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
