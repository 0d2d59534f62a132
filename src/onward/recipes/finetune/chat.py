"""From conversations to tokens, with the answers marked."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from onward.errors import InputError
from onward.recipes.finetune.forms import Message
from onward.recipes.finetune.template import PLAIN_TEMPLATE, TYPED, Template

IGNORED = -100
MAX_CHARACTERS = 10**7
MAX_MESSAGES = 1000
"""Each answer's prompt is rendered anew, so the work grows as the square of this."""


class Chat:
    """A tokenizer with its chat template. A model that has none gets a plain one."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        stop_tokens: Collection[int],
        *,
        date: datetime,
        thinking: bool | None,
    ) -> None:
        if not tokenizer.is_fast or tokenizer.eos_token is None:
            raise InputError(
                "Fine-tuning needs a tokenizer with a tokenizer.json and an end-of-text token. "
                "Choose another model.name."
            )
        tokenizer.chat_template = template or tokenizer.chat_template or PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._controls = {number: token.content for number, token in added.items() if token.special}
        declared = {tokenizer.eos_token_id, *stop_tokens}
        stops = [added[number].content for number in declared if number in added]
        try:
            self._template = Template(
                tokenizer, self._controls.values(), stops, date=date, thinking=thinking
            )
        except InputError as error:
            raise InputError(f"On a trial conversation, {error}") from None
        self.stop_tokens: set[int] = declared | {*self._tokens(self._template.stop)[-1:]}

    def rows(self, messages: Sequence[Message], max_length: int) -> list[list[int]]:
        """The places of the answers to learn, in groups that one row of tokens can hold.

        That is one group, unless the template changes earlier turns as the conversation goes on.
        Qwen 3's drops their thoughts, for one. The rows end once a prompt fills `max_length`.
        """
        if len(messages) > MAX_MESSAGES:
            raise InputError(f"it has more than {MAX_MESSAGES:,} messages, which is the limit.")
        if sum(len(m.content) + len(m.thought) for m in messages) > MAX_CHARACTERS:
            raise InputError(f"it has more than {MAX_CHARACTERS:,} characters, which is the limit.")
        answers = [index for index, message in enumerate(messages) if message.learned]
        if len(answers) == 1:
            return [answers]
        rows: list[list[int]] = []
        so_far = ""
        for index in answers:
            prompt, reply = self._template.exchange(messages[: index + 1])
            if not rows or not prompt.startswith(so_far):
                if rows and len(self._tokens(prompt)) >= max_length:
                    break
                rows.append([])
            rows[-1].append(index)
            so_far = prompt + reply
        return rows

    def encode(self, messages: Sequence[Message], row: list[int]) -> tuple[list[int], list[int]]:
        """One of the `rows`: its tokens, and labels that are IGNORED outside its answers."""
        tokens: list[int] = []
        labels: list[int] = []
        so_far = stop = ""
        for index in row:
            prompt, reply = self._template.exchange(messages[: index + 1])
            read, written = self._tokens_of_exchange(prompt[len(so_far) :], reply, after=stop)
            tokens += read + written
            labels += [IGNORED] * len(read) + written
            so_far, stop = prompt + reply, self._template.stop
        # A conversation's last row has all of it, as `apply_chat_template` would give it.
        is_last = not any(message.learned for message in messages[row[-1] + 1 :])
        if is_last and (whole := self._template.text(messages)).startswith(so_far):
            tokens += self._tokens(whole[len(so_far) :], after=stop)
        return tokens, labels + [IGNORED] * (len(tokens) - len(labels))

    def ask(self, question: str) -> list[int]:
        return self._tokens(self._template.text([Message("user", question)], ask=True))

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))

    def _tokens_of_exchange(
        self, prompt: str, reply: str, after: str
    ) -> tuple[list[int], list[int]]:
        """The prompt keeps the tokens that it has at inference, even where its end and the reply's
        beginning would make one token together."""
        read, both = self._tokens(prompt, after), self._tokens(prompt + reply, after)
        if both[: len(read)] == read:
            return read, both[len(read) :]
        # Some tokenizers put a space before any text that follows a control token.
        stop = self._template.stop
        line_end, both = self._tokens("\n", after=stop), self._tokens("\n" + reply, after=stop)
        if both[: len(line_end)] == line_end:
            return read, both[len(line_end) :]
        return read, self._tokens(reply, after=stop)

    def _tokens(self, text: str, after: str = "") -> list[int]:
        """`after` is the control token before `text`, or a tokenizer may begin with a space."""
        text = after + text
        typed = {mark.start() - 1 - count for count, mark in enumerate(re.finditer(TYPED, text))}
        text = text.replace(TYPED, "")
        options = {"add_special_tokens": False, "verbose": False}
        whole = self.tokenizer(
            text, return_offsets_mapping=True, split_special_tokens=False, **options
        )
        tokens = []
        for token, (start, end) in zip(whole.input_ids, whole.offset_mapping, strict=True):
            if start < len(after):
                continue
            if token in self._controls and not typed.isdisjoint(range(start, end)):
                spelled = self.tokenizer(text[start:end], split_special_tokens=True, **options)
                tokens += spelled.input_ids
            else:
                tokens.append(token)
        return tokens
