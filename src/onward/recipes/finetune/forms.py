"""From a record to its messages: the forms of OpenAI, Alpaca, ShareGPT and ms-swift."""

import json
import re
from collections.abc import Collection
from itertools import product
from typing import Any, NamedTuple

from onward.errors import InputError, some, suggest
from onward.recipes.finetune.marks import (
    RefusedKeys,
    as_word,
    is_given,
    is_off,
    refuse_unsupported,
    take_switches,
    take_verdicts,
)
from onward.recipes.finetune.records import decoded

FORMS = (
    'Write "messages" or "conversations", or one of the pairs "prompt" and "completion", '
    '"instruction" and "output", or "query" and "response"'
)
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")

_TURN_LISTS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("instruction", "query", "question", "problem", "prompt", "input")
_ANSWER_KEYS = ("completion", "output", "response", "solution", "answer")
_PAIRS = (("prompt", "completion"), *product(_QUESTION_KEYS, _ANSWER_KEYS))
_MODES = ("on", "off", "true", "false", "none", "low", "medium", "high")
"""Some files say under "reasoning" how much the model was to think, and not what it thought."""
_ROLES = ("system", "user", "assistant")
_OTHER_ROLE_NAMES = {"developer": "system", "human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model"), "assistant"
)
_TOOL_ROLE = re.compile(r"(tool|function)([_-]\w+)?|observations?|ipython")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Message(NamedTuple):
    role: str
    content: str
    learned: bool = False
    thought: str = ""


class Reader:
    """Takes each key that it knows out of a record, so that it can say which ones are left."""

    def __init__(self, ignored_keys: Collection[str] = ()) -> None:
        self._ignored = {key.lower() for key in ignored_keys}
        self.unread_keys: set[str] = set()

    def messages(self, record: Any) -> tuple[Message, ...]:
        """None of them is `learned` if the record is marked as not to be."""
        if not isinstance(record, dict):
            raise InputError(f"this example is no object with keys. {FORMS}.")
        fields = self._open(record)
        messages = self._dialogue(fields)
        leading = 1 if messages and messages[0].role == "system" else 0
        messages[leading:leading] = self._history(fields)
        for key in ("system", "system_prompt"):
            _add_system(messages, self._optional_text(fields, key), key)

        answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if not answers:
            raise InputError("there is no answer to learn: no message has the role 'assistant'.")
        if not (last := messages[answers[-1]]).thought:
            messages[answers[-1]] = last._replace(thought=self._thought(fields))
        if not all([*take_switches(fields).values(), *take_verdicts(fields)]):
            messages = [message._replace(learned=False) for message in messages]
        if messages[0].learned:
            raise InputError("the first message is an answer. Put a question before it.")
        if any(message.learned and not message.content.strip() for message in messages):
            raise InputError("an answer is empty. Fill it in, or remove the example.")
        self.unread_keys.update(fields)
        return tuple(messages)

    def _open(self, record: dict[str, Any]) -> dict[str, Any]:
        fields = {key: value for key, value in record.items() if key not in self._ignored}
        refuse_unsupported(fields)
        return fields

    def _dialogue(self, fields: dict[str, Any]) -> list[Message]:
        if key := next((key for key in _TURN_LISTS if is_given(fields.get(key))), None):
            messages = self._turns(fields.pop(key), key)
            answer = next((key for key in _ANSWER_KEYS if is_given(fields.get(key))), None)
            if answer and messages and messages[-1].role == "user":
                messages += self._side(fields, answer, "assistant")
            return messages
        for question, answer in _PAIRS:
            if question in fields and answer in fields:
                asked = self._question(fields, question, is_whole=(question, answer) == _PAIRS[0])
                return asked + self._side(fields, answer, "assistant")
        raise InputError(f"this example has the keys {some(map(repr, fields))}. {FORMS}.")

    def _question(self, fields: dict[str, Any], key: str, *, is_whole: bool) -> list[Message]:
        """A prompt with a completion `is_whole`: any other question is only its source."""
        asked = [message._replace(learned=False) for message in self._side(fields, key, "user")]
        # Alpaca's instruction is about its "input", and Dolly's about its "context".
        for name in ("input",) if is_whole else ("input", "context"):
            more = self._optional_text(fields, name)
            if more and (key == "instruction" or not any(more in m.content for m in asked)):
                last = asked.pop() if asked else Message("user", "")
                asked.append(last._replace(content="\n".join(filter(None, (last.content, more)))))
        question = "\n".join(message.content for message in asked)
        for name in () if is_whole else _QUESTION_KEYS:
            other = self._optional_text(fields, name)
            parts = question.split("\n")
            if other not in question and not (question and all(part in other for part in parts)):
                raise RefusedKeys(f'it has two questions, "{key}" and "{name}".', name)
        return asked

    def _side(self, fields: dict[str, Any], key: str, role: str) -> list[Message]:
        if isinstance(value := fields.pop(key), list):
            return self._turns(value, key)
        return [Message(role, self._text(value, key), role == "assistant")]

    def _history(self, fields: dict[str, Any]) -> list[Message]:
        if not is_given(history := decoded(fields.pop("history", None))):
            return []
        if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
            history = [{"user": question, "assistant": answer} for question, answer in history]
        return self._turns(history, "history")

    def _turns(self, value: Any, key: str) -> list[Message]:
        turns = decoded(value)
        turns = [*map(decoded, turns)] if isinstance(turns, list) else [None]
        if not all(isinstance(turn, dict) for turn in turns):
            pairs = ", or of [question, answer] pairs" if key == "history" else ""
            raise InputError(f'"{key}" must be a list of {{"role": ..., "content": ...}}{pairs}.')
        return [message for turn in turns for message in self._turn(turn)]

    def _turn(self, turn: dict[str, Any]) -> list[Message]:
        fields, before = self._open(turn), []
        if is_off(turn.get("weight")):  # Ignoring the records' weights mustn't undo this.
            fields["weight"] = turn["weight"]
        if as_word(fields.pop("channel", "final")) != "final":
            raise RefusedKeys('a message has a "channel". Give a thought as "thinking".', "channel")
        if "assistant" in fields and "role" not in fields:  # A question and its answer in one.
            asker = "human" if "human" in fields else "user"
            before = [Message("user", self._text(fields.pop(asker, None), asker))]
            _add_system(before, self._optional_text(fields, "system"), "system")
            role, key = "assistant", "assistant"
        elif "role" not in fields and "from" not in fields:
            raise InputError(f'a message has the keys {some(map(repr, fields))}, and no "role".')
        else:
            role = _role(fields.pop("role" if "role" in fields else "from"))
            key = "value" if "value" in fields and "content" not in fields else "content"
        switches = take_switches(fields)
        content = self._text(fields.pop(key, None), key)
        if role == "assistant":
            message = Message(role, content, all(switches.values()), self._thought(fields))
        else:
            # Many files give every turn a weight, and mean only the answers'.
            if on := next((name for name in switches if switches[name] and name != "weight"), None):
                problem = f'a {role} message has "{on}" on, but only answers are learned.'
                raise RefusedKeys(problem, on)
            message = Message(role, content)
        self.unread_keys.update(fields)
        return [*before, message]

    def _text(self, value: Any, key: str) -> str:
        if isinstance(value, list) and all(isinstance(part, dict) for part in value):
            value = "".join(self._part(self._open(part), key) for part in value)
        if not isinstance(value, str):
            found = f", not {json.dumps(value)}" if isinstance(value, float | bool | None) else ""
            raise InputError(f'"{key}" must be text{found}.')
        if _SURROGATE.search(value):
            raise InputError(f'"{key}" holds half of a character: a lone surrogate like \\ud83d.')
        return value

    def _optional_text(self, fields: dict[str, Any], key: str) -> str:
        value = fields.pop(key, None)
        return self._text(value, key) if is_given(value) else ""

    def _thought(self, fields: dict[str, Any]) -> str:
        keys = [key for key in THOUGHT_KEYS if key in fields and as_word(fields[key]) not in _MODES]
        texts = {key: self._optional_text(fields, key) for key in keys}
        thoughts = {key: text for key, text in texts.items() if text.strip()}
        if len({*thoughts.values()}) > 1:
            raise InputError(f"its {some(map(repr, thoughts))} differ. Keep one of them.")
        return next(iter(thoughts.values()), "")

    def _part(self, fields: dict[str, Any], key: str) -> str:
        kind = fields.pop("type", "text")
        if kind == "text" and "text" not in fields:
            fields["text"] = fields.pop("value", None)
        if not isinstance(fields.get("text"), str) or kind in THOUGHT_KEYS:
            raise InputError(f'"{key}" must be text, but has a part of the type {kind!r}.')
        if off := next((name for name, on in take_switches(fields).items() if not on), None):
            raise InputError(f'a part of "{key}" has "{off}" off. Mark the whole message instead.')
        text: str = fields.pop("text")
        self.unread_keys.update(fields)
        return text


def _role(value: Any) -> str:
    role = as_word(value)
    role = _OTHER_ROLE_NAMES.get(role, role)
    if _TOOL_ROLE.fullmatch(role):
        raise InputError(f"a message has the role {role!r}, but tool calls are not supported.")
    if role not in _ROLES:
        raise InputError(f"a message has the role {role!r}. {suggest(role, _ROLES)}")
    return role


def _add_system(messages: list[Message], text: str, key: str) -> None:
    present = [message.content.strip() for message in messages if message.role == "system"]
    if text and not present:
        messages.insert(0, Message("system", text))
    elif text.strip() and text.strip() not in present:
        raise RefusedKeys(f'its "{key}" differs from its system message.', key)
