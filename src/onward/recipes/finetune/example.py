"""Synthetic examples to try the recipe on: fruit orders in prose, each answered by a ticket.

python -m onward.recipes.finetune.example orders.jsonl
"""

import json
import random
import sys
from pathlib import Path

from onward.files import replace_file

_COUNTS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
_FRUITS = ("apples", "pears", "plums", "lemons", "melons", "figs", "peaches", "mangoes", "limes")
_CITIES = ("Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Dublin", "Madrid", "Sydney", "Boston")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_ORDERS = (
    "Send {count} {fruit} to {city} on {day}.",
    "We need {count} {fruit} in {city} by {day}, please.",
    "{city} wants {count} {fruit} this {day}.",
    "On {day}, could you ship {count} {fruit} to our shop in {city}?",
)


def write(path: Path, count: int = 400) -> None:
    """The same file every time."""
    choose, lines = random.Random(0).choice, []
    for _ in range(count):
        amount, fruit, city, day = map(choose, (_COUNTS, _FRUITS, _CITIES, _DAYS))
        prompt = choose(_ORDERS).format(count=amount, fruit=fruit, city=city, day=day)
        ticket = f"{_COUNTS.index(amount) + 2} x {fruit} | {city} | {day[:3]}"
        lines.append(json.dumps({"prompt": prompt, "completion": ticket}).encode() + b"\n")
    replace_file(path, lines)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-") or Path(sys.argv[1]).exists():
        sys.exit("Usage: python -m onward.recipes.finetune.example NEW_FILE.jsonl")
    write(Path(sys.argv[1]))
