"""Reading conversations from JSON Lines, as people and their tools write them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from onward.errors import InputError, some, suggest
from onward.text import read_text

MAX_FILE_BYTES = 2**30
_ROLES = ("system", "user", "assistant")
_OTHER_NAMES = {"developer": "system", "human": "user"}
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # Joined files have byte-order marks inside.
_SURROGATE = re.compile("[\ud800-\udfff]")
_FORMS = 'Write {"messages": [{"role": ..., "content": ...}]} or {"prompt": ..., "completion": ...}'


class Message(NamedTuple):
    role: str
    content: str
    learned: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    origin: str = field(compare=False)
    """Its file and line, for errors."""


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for origin, record in _records(path):
        try:
            conversations.append(Conversation(_messages(record), origin))
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
    if not conversations:
        raise InputError(f"{path} holds no examples. {_FORMS} on each line.")
    return conversations


def split(
    conversations: list[Conversation], held_out: float
) -> tuple[list[Conversation], list[Conversation]]:
    """Training's and validation's. The choice goes by content, so it depends on neither the seed
    nor the order of the file, and copies of one example never end up on both sides."""
    distinct = sorted(
        {conversation.messages for conversation in conversations},
        key=lambda messages: xxh3_64_intdigest(json.dumps(messages).encode()),
    )
    count = max(round(len(distinct) * held_out), 1) if held_out else 0
    if count >= len(distinct):
        raise InputError(
            f"Holding out {count} of {len(distinct)} distinct examples leaves none to train on. "
            "Add examples, or set data.held_out=0."
        )
    chosen = set(distinct[:count])
    return (
        [conversation for conversation in conversations if conversation.messages not in chosen],
        [conversation for conversation in conversations if conversation.messages in chosen],
    )


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each JSON value with its place. One may span lines, and an array of them is opened."""
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    # An answer that is a number stays as it was written: 1.10, not 1.1.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_object)
    line, counted, end = 1, 0, 0
    while (start := _BETWEEN_RECORDS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        origin = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            cause = error.msg.removesuffix(" at")
            raise InputError(f"{origin}: this is not valid JSON: {cause} at {place}.") from None
        except RecursionError:
            raise InputError(f"{origin}: this JSON is nested too deeply.") from None
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        if isinstance(value, list):
            yield from ((f"{origin}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield origin, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keys in lower case, and without the nulls that an exported table has for absent ones."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if value is not None and fields.setdefault(name, value) != value:
            raise InputError(f"the key {name!r} appears twice, with different values.")
    return fields


def _messages(record: Any) -> tuple[Message, ...]:
    keys = record.keys() if isinstance(record, dict) else set()
    if "messages" in keys:
        messages = _turns(record["messages"], "messages")
    elif {"prompt", "completion"} <= keys:
        asked, answered = _side(record, "prompt", "user"), _side(record, "completion", "assistant")
        messages = [message._replace(learned=False) for message in asked] + answered
    else:
        found = f"has the keys {some(map(repr, keys))}" if keys else "is no object with keys"
        raise InputError(f"this example {found}. {_FORMS}.")
    if record.get("tools"):
        raise InputError("tool calls are not supported. Write them out in the messages' content.")
    if record.get("system") and not any(message.role == "system" for message in messages):
        messages.insert(0, Message("system", _text(record["system"], "system")))
    if not any(message.learned for message in messages):
        raise InputError("there is no answer to learn: no message has the role 'assistant'.")
    if messages[0].learned:
        raise InputError("the first message is an answer. Put a question before it.")
    if any(message.learned and not message.content.strip() for message in messages):
        raise InputError("an answer is empty. Fill it in, or remove the example.")
    return tuple(messages)


def _side(record: dict[str, Any], key: str, role: str) -> list[Message]:
    if isinstance(record[key], list):
        return _turns(record[key], key)
    return [Message(role, _text(record[key], key), role == "assistant")]


def _turns(turns: Any, key: str) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f'"{key}" must be a list of {{"role": ..., "content": ...}} objects.')
    messages = []
    for turn in turns:
        role = str(turn.get("role", "")).strip().lower()
        role = _OTHER_NAMES.get(role, role)
        if turn.get("tool_calls") or role == "tool":
            raise InputError("tool calls are not supported. Write them out in the content.")
        if role not in _ROLES:
            raise InputError(f"a message has the role {role!r}. {suggest(role, _ROLES)}")
        if (weight := turn.get("weight", "1")) not in ("0", "0.0", False, "1", "1.0", True):
            raise InputError(f'a message\'s "weight" must be 0 or 1, not {weight}.')
        learned = role == "assistant" and float(weight) == 1
        messages.append(Message(role, _text(turn.get("content"), "content"), learned))
    return messages


def _text(value: Any, key: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        parts = [part.get("text") for part in value]
        value = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(value, str):
        raise InputError(f'"{key}" must be text.')
    if _SURROGATE.search(value):
        raise InputError(f'"{key}" holds half of a character: a lone surrogate such as \\ud83d.')
    return value
