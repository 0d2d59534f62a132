"""From conversations to tokens, with the answers marked."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.errors import InputError, needs_extra, some, warn
from onward.recipes.finetune.records import Conversation, Message

with needs_extra("recipes"):
    from jinja2 import TemplateError

IGNORED = -100
MAX_CHARACTERS = 10**7
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_OTHER_TEMPLATE = "Change the example, or give another chat template as model.template."


class Chat:
    """A tokenizer with its chat template. A model that has none gets a plain one."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        if not tokenizer.is_fast or tokenizer.eos_token is None:
            raise InputError(
                "Fine-tuning needs a tokenizer with a tokenizer.json and an end-of-text token. "
                "Choose another model.name."
            )
        tokenizer.chat_template = template or tokenizer.chat_template or PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._controls = {number: token.content for number, token in added.items() if token.special}
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._answer_end = re.compile(rf"\s*(?:{self._control.pattern})")
        _, labels = self.encode([Message("user", "Hi"), Message("assistant", "Yes", learned=True)])
        last = [label for label in labels if label != IGNORED][-1]
        self.stop_tokens: set[int] = {tokenizer.eos_token_id} | ({last} & self._controls.keys())

    def encode(
        self, messages: Sequence[Message], *, ask: bool = False
    ) -> tuple[list[int], list[int]]:
        """Tokens, and labels that are IGNORED outside the answers. `ask` opens a further answer."""
        if sum(len(message.content) for message in messages) > MAX_CHARACTERS:
            raise InputError(f"it has more than {MAX_CHARACTERS:,} characters, which is the limit.")
        text = self._render(messages, ask)
        # A control token that someone typed must stay text. This twin has only the template's.
        blanked = [message._replace(content=self._blank(message.content)) for message in messages]
        twin = text if blanked == [*messages] else self._render(blanked, ask)
        if len(twin) != len(text):
            raise InputError(f"the chat template acts on a control token in it. {_OTHER_TEMPLATE}")
        in_answer = bytearray(len(text) + 1)
        for index, message in enumerate(messages):
            if message.learned:
                start, end = self._answer(twin, blanked, index)
                in_answer[start:end] = b"\1" * (end - start)

        options = {"add_special_tokens": False, "verbose": False}
        whole = self.tokenizer(
            text, return_offsets_mapping=True, split_special_tokens=False, **options
        )
        tokens: list[int] = []
        labels: list[int] = []
        for token, (start, end) in zip(whole.input_ids, whole.offset_mapping, strict=True):
            parts = [token]
            if token in self._controls and (typed := text[start:end]) != twin[start:end]:
                parts = self.tokenizer(typed, split_special_tokens=True, **options).input_ids
            tokens += parts
            # Some tokenizers give a space no width, and place it at its end.
            learned = any(in_answer[start:end] if start < end else in_answer[end - 1 : end])
            labels += parts if learned else [IGNORED] * len(parts)
        return tokens, labels

    def ask(self, question: str) -> list[int]:
        return self.encode([Message("user", question)], ask=True)[0]

    def _blank(self, content: str) -> str:
        return self._control.sub(lambda found: "x" * len(found[0]), content)

    def _render(self, messages: Sequence[Message], ask: bool) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=ask
            )
        except TemplateError as error:
            raise InputError(f"the chat template failed: {error}. {_OTHER_TEMPLATE}") from None
        return str(text)

    def _answer(self, text: str, messages: Sequence[Message], index: int) -> tuple[int, int]:
        """What the model has to write: from the end of its prompt to the token that ends a turn."""
        prompt, content = self._render(messages[:index], ask=True), messages[index].content.strip()
        if not text.startswith(prompt) or (found := text.find(content, len(prompt))) < 0:
            raise InputError(
                "the chat template rewrites messages as the conversation goes on, so the answers "
                f"can't be found. {_OTHER_TEMPLATE}"
            )
        closing = self._answer_end.match(text, found + len(content))
        return len(prompt), closing.end() if closing else found + len(content)

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))


class Examples:
    """Conversations, tokenised as they are used, so that a large file needs little memory."""

    def __init__(self, conversations: list[Conversation], chat: Chat, max_length: int) -> None:
        self.conversations, self.chat, self.max_length = conversations, chat, max_length

    def __len__(self) -> int:
        return len(self.conversations)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens, labels = self._encode(self.conversations[index])
        return torch.tensor(tokens[: self.max_length]), torch.tensor(labels[: self.max_length])

    def _encode(self, conversation: Conversation) -> tuple[list[int], list[int]]:
        try:
            return self.chat.encode(conversation.messages)
        except InputError as error:
            raise InputError(f"{conversation.origin}: {error}") from None

    def check(self, name: str) -> None:
        """Fail on a bad example now rather than mid-run, and say what the length limit cuts."""
        cut, lost = [], 0
        for conversation in self.conversations:
            _, labels = self._encode(conversation)
            if len(labels) > self.max_length:
                cut.append(conversation.origin)
                lost += all(label == IGNORED for label in labels[: self.max_length])
        limit = f"{self.max_length} tokens (data.max_length, or the model's own limit)"
        if lost and lost == len(self):
            raise InputError(f"No {name} example has any of its answer within {limit}.")
        if cut:
            warn(
                f"{len(cut)} of {len(self)} {name} examples are cut to {limit}, and {lost} of them "
                f"lose their whole answer: {some(cut, 3)}."
            )


def collate(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Attention is causal, so padding on the right needs no mask, and any token will do."""
    tokens, labels = map(list, zip(*examples, strict=True))
    return pad_sequence(tokens, True), pad_sequence(labels, True, IGNORED)
