"""What a model reads and what it must write, according to its chat template.

Nothing is searched for in a rendered conversation, since an answer may say anything. The prompt
for an answer is what the template gives at inference, and the reply is what it adds to that prompt
when the answer is the last message.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from onward.errors import InputError
from onward.recipes.finetune.forms import THOUGHT_KEYS, Message

TYPED = "\ud800"
"""Follows the first character of a control token that is a message's text. It hides the token from
the template, and no message can hold it, since it is half of a character."""
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_OTHER_TEMPLATE = "Change the example, or give another chat template as model.template."
_OPEN, _CLOSE = "<think>", "</think>"
_OPEN_AT_END = re.compile(rf"{_OPEN}(\s*)\Z")
_ANSWER, _THOUGHT = "1234567", "7654321"  # for trials; digits survive a template's filters
_QUESTION = {"role": "user", "content": "Hi"}


class Exchange(NamedTuple):
    prompt: str
    reply: str
    """It ends with a token that stops the model."""


class Template:
    """`controls` are the tokenizer's special tokens, and `stops` those that stop the model."""

    def __init__(
        self,
        tokenizer: Any,
        controls: Collection[str],
        stops: Collection[str],
        *,
        date: datetime,
        thinking: bool | None,
    ) -> None:
        self._tokenizer, self._thinking = tokenizer, thinking
        self._source = _on_date(tokenizer.get_chat_template(), date)
        self._typed = re.compile(f"(?={_any_of([*controls, _OPEN, _CLOSE])})(?s:.)")

        # The template's habits are found by trying it.
        answered = [_QUESTION, {"role": "assistant", "content": _ANSWER}]
        before, found, self._after_answer = self._render(answered).rpartition(_ANSWER)
        if not found:
            raise InputError("the chat template leaves answers out. Give one as model.template.")
        self._closing, self.stop = self._find_closing(answered, controls, stops)
        prompt = self._render([_QUESTION], ask=True)
        self._before_answer = before[len(prompt) :] if before.startswith(prompt) else ""
        self._prompt_opens_thought = bool(_OPEN_AT_END.search(prompt))
        with_key = [_QUESTION, answered[1] | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)]
        inline = [_QUESTION, {"role": "assistant", "content": _OPEN + _THOUGHT + _CLOSE + _ANSWER}]
        self._writes_thoughts = _THOUGHT in self._render(with_key, thinking=True)
        self._has_thoughts = (
            self._writes_thoughts
            or _OPEN in controls
            or _THOUGHT not in self._render([*inline, _QUESTION], ask=True, thinking=True)
            or bool(_OPEN_AT_END.search(self._render([_QUESTION], ask=True, thinking=True)))
        )

    def text(self, messages: Sequence[Message], *, ask: bool = False) -> str:
        """The messages as the template writes them. `ask` opens a further answer."""
        return self._render([*map(self._turn, messages)], ask=ask)

    def exchange(self, messages: Sequence[Message]) -> Exchange:
        """For the last of the messages, which is an answer."""
        thought, _ = self._thought_and_rest(messages[-1])
        if thought.strip() and not self._has_thoughts:
            raise InputError(
                'an answer has a thought ("reasoning_content", "reasoning" or "thinking"), and the '
                "chat template has no place for one. Write it into the answer, or train without "
                f"it: '++data.ignore_keys=[{','.join(THOUGHT_KEYS)}]'."
            )
        thinks, turns = bool(thought.strip()), [*map(self._turn, messages)]
        prompt = self._render(turns[:-1], ask=True, thinking=thinks)
        whole = self._render(turns, thinking=thinks)
        if not whole.endswith(self._after_answer):
            raise InputError(f"the chat template ends this answer unlike others. {_OTHER_TEMPLATE}")
        whole = whole.removesuffix(self._after_answer)
        if whole.startswith(prompt) and (self._writes_thoughts or not thinks):
            reply = whole[len(prompt) :]
        elif thinks or _OPEN_AT_END.search(prompt):
            reply = self._with_thought(messages[-1], prompt)
        else:  # Mistral's has the system message only in a question that isn't answered yet.
            marked = self._render([*turns[:-1], {"role": "assistant", "content": _ANSWER}])
            if not whole.startswith(before := marked.rpartition(_ANSWER)[0]):
                raise InputError(f"the answer can't be told from its prompt. {_OTHER_TEMPLATE}")
            reply = self._before_answer + whole[len(before) :]
        return Exchange(prompt, reply + self._closing)

    def _find_closing(
        self, answered: list[dict[str, str]], controls: Collection[str], stops: Collection[str]
    ) -> tuple[str, str]:
        """What a reply has after its answer, and the token that ends this."""
        control = re.compile(_any_of([*controls, *stops]))
        if first := control.search(self._after_answer):
            # An inner part, such as a channel, may be closed before the turn is.
            found: re.Match[str] | None = first
            while found and found[0] not in stops:
                found = control.match(self._after_answer, found.end())
            last = found or first
            return self._after_answer[: last.end()], last[0]
        # The template doesn't end a turn. GLM stops at the token that begins the user's next one.
        following = self._render([*answered, _QUESTION], ask=True).rpartition(_ANSWER)[2]
        first = control.search(following.partition(_QUESTION["content"])[0])
        if first and first[0] in stops:
            return following[: first.end()], first[0]
        return self._tokenizer.eos_token, self._tokenizer.eos_token

    def _with_thought(self, answer: Message, prompt: str) -> str:
        """The reply where the template can't give it. DeepSeek-R1's prompt opens a thought, for
        one, and its answers are rendered without any."""
        thought, rest = map(self._hide, self._thought_and_rest(answer))
        opened = _OPEN_AT_END.search(prompt)
        if not opened and (self._writes_thoughts or prompt.rstrip().endswith(_CLOSE)):
            raise InputError(
                "an answer has a thought, but the chat template's prompt allows none. Leave "
                "model.thinking unset, or give another chat template as model.template."
            )
        gap = opened[1] if opened else "\n"
        if answer.thought or rest == self._hide(answer.content):  # It isn't written with the tags.
            thought, rest = gap + thought.strip() + gap, gap + gap + rest.strip()
        return (thought.removeprefix(gap) if opened else _OPEN + thought) + _CLOSE + rest

    def _thought_and_rest(self, message: Message) -> tuple[str, str]:
        """An answer may begin with its thought. Any other mention of the tags is mere text."""
        before, tag, after = message.content.partition(_CLOSE)
        if not (tag and message.role == "assistant" and self._has_thoughts):
            return message.thought, message.content
        if before.lstrip().startswith(_OPEN):
            thought = before.lstrip().removeprefix(_OPEN)
            if message.thought and thought.strip() not in ("", message.thought.strip()):
                raise InputError(f"an answer has one thought in {_OPEN} and another under a key.")
            return message.thought or thought, after
        # What a model wrote after a prompt that opened the thought has no opening tag.
        on_its_own_line = before.endswith("\n") and after.startswith("\n")
        is_thought = _OPEN not in before and (self._prompt_opens_thought or on_its_own_line)
        if is_thought and not message.thought:
            return before, after
        return message.thought, message.content

    def _turn(self, message: Message) -> dict[str, str]:
        thought, content = self._thought_and_rest(message)
        if self._writes_thoughts and content != message.content:  # It puts its own gaps in.
            thought, content = thought.strip(), content.lstrip()
        turn = {"role": message.role, "content": self._hide(content)}
        return turn | dict.fromkeys(THOUGHT_KEYS if thought.strip() else (), self._hide(thought))

    def _hide(self, text: str) -> str:
        return self._typed.sub(lambda first: first[0] + TYPED, text)

    def _render(
        self, turns: list[dict[str, str]], *, ask: bool = False, thinking: bool = False
    ) -> str:
        """`thinking` turns that mode on, unless the config has chosen."""
        variables: dict[str, Any] = {"chat_template": self._source}
        if thinking or self._thinking is not None:
            mode = thinking if self._thinking is None else self._thinking
            variables |= {"enable_thinking": mode, "thinking": mode}
        try:
            text = self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=ask, **variables
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template failed: {error}. {_OTHER_TEMPLATE}") from None
        return str(text)


def _on_date(source: str, date: datetime) -> str:
    """The template with a `strftime_now` of its own, since transformers passes it no functions."""
    if "strftime_now" not in source:
        return source
    parts = {f"%{code}": date.strftime(f"%{code}") for code in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"}
    parts |= {f"%-{code}": str(int(parts[f"%{code}"])) for code in "dHIjmMS"}
    filters = "".join(f" | replace({code!r}, {part!r})" for code, part in parts.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted({*tokens}, key=len, reverse=True)))
