"""A file's conversations, and their split into training and validation."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from xxhash import xxh3_64_intdigest

from onward.errors import InputError, some, warn
from onward.recipes.finetune.forms import FORMS, Message, Reader
from onward.recipes.finetune.marks import RefusedKeys
from onward.recipes.finetune.records import read_records

_MARKS = 'as by "label": false, "loss": false or "weight": 0'


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    origin: str = field(compare=False)
    """Its file and line, for errors."""


def read_conversations(
    path: Path, *, ignore_keys: Collection[str] = (), skip_bad: bool = False, lenient: bool = False
) -> tuple[list[Conversation], list[str]]:
    """Those that have something to learn, and notes on what else the file holds.

    `lenient` ignores the keys that would be refused, with a warning.
    """
    reader, conversations, problems, unwanted = Reader(ignore_keys), [], [], 0
    refused: set[str] = set()
    for origin, record in read_records(path):
        try:
            messages = reader.messages(record)
        except InputError as error:
            problems.append(f"{origin}: {error}")
            refused.update(error.keys if isinstance(error, RefusedKeys) else ())
            continue
        if any(message.learned for message in messages):
            conversations.append(Conversation(messages, origin))
        else:
            unwanted += 1

    to_ignore = sorted({*ignore_keys, *refused})
    if refused and lenient:
        warn(f"{problems[0]} This config is an older one, so these are ignored: {some(to_ignore)}.")
        return read_conversations(path, ignore_keys=to_ignore, lenient=True)
    count = f"{len(problems):,} of {len(problems) + len(conversations) + unwanted:,} examples"
    if problems and not (skip_bad and conversations):
        advice = []
        if refused:
            advice.append(f"'data.ignore_keys=[{','.join(to_ignore)}]' trains without those keys.")
        if conversations:
            advice.append(f"data.skip_bad=true leaves out the {count} that are bad.")
        raise InputError(" ".join([problems[0], *advice]))
    if problems:
        warn(f"{count} are left out. The first is {problems[0]}")
    if unwanted and not conversations:
        raise InputError(f"{path} has no answer to learn: each is marked, {_MARKS}.")
    if not conversations:
        raise InputError(f"{path} holds no examples. {FORMS} in each.")

    notes = [f"{path}: left out {unwanted:,} marked as not to learn, {_MARKS}."] if unwanted else []
    if reader.unread_keys:
        notes.append(f"{path}: these keys are not read: {some(sorted(reader.unread_keys), 30)}.")
    return conversations, notes


def split(
    conversations: list[Conversation], held_out: float
) -> tuple[list[Conversation], list[Conversation]]:
    """Training's and validation's. The choice goes by content, so it depends on neither the seed
    nor the order of the file, and copies of one example never end up on both sides."""
    hashes = [*map(_hash, conversations)]
    distinct = sorted({*hashes})
    count = max(round(len(distinct) * held_out), 1) if held_out else 0
    if count >= len(distinct):
        raise InputError(
            f"Holding out {count} of {len(distinct)} distinct examples leaves none to train on. "
            "Add examples, or set data.held_out=0."
        )
    chosen, pairs = {*distinct[:count]}, [*zip(conversations, hashes, strict=True)]
    return [c for c, key in pairs if key not in chosen], [c for c, key in pairs if key in chosen]


def _hash(conversation: Conversation) -> int:
    """A resumed run must meet the same split, so this never changes. Thoughts don't count."""
    said = [(m.role, m.content, m.learned) for m in conversation.messages]
    return xxh3_64_intdigest(json.dumps(said).encode())
