"""Saying which example an error came from, since every restart meets it again.

The words are added as a note, so the error keeps its type, and passes out of a worker with them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Subset


def name_in_dataset(dataset: Any, index: int) -> str:
    """An index, and behind a Subset the one that its owner can look up."""
    inner, wrapped = index, isinstance(dataset, Subset)
    while isinstance(dataset, Subset):
        dataset, inner = dataset.dataset, int(dataset.indices[inner])
    return f"{index} (index {inner} of the {type(dataset).__name__})" if wrapped else str(index)


def note_example(error: Exception, name: str, source: str) -> None:
    error.add_note(f"It came from loading example {name} of {source}.")


def note_batch(
    error: Exception,
    work: Callable[[list[Any]], Any],
    inputs: Sequence[Any],
    names: Sequence[str],
    source: str,
) -> None:
    """`work(inputs)` raised `error`. Trying the inputs one by one may show which is to blame."""
    alike = (name for name, one in zip(names, inputs, strict=True) if _fails(work, one, error))
    culprit = next(alike, None)
    # If the first two both fail, the fault is likely the function's own.
    if culprit is not None and not (culprit == names[0] and [next(alike, None)] == names[1:2]):
        note_example(error, culprit, source)
    else:
        error.add_note(f"It came from the batch of these examples of {source}: {', '.join(names)}.")


def _fails(work: Callable[[list[Any]], Any], one: Any, like: Exception) -> bool:
    try:
        work([one])
    except Exception as error:
        return type(error) is type(like)
    return False
