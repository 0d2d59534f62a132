"""Whether each value that a metric computes is better high or low."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from onward.metrics.foreign import replaced, torchmetrics_in

_MODES: dict[Any, str] = {True: "max", False: "min"}


def compute_with_directions(metric: Any) -> list[tuple[str, Any, str | None]]:
    """Each key and value of the metric, with "min", "max", or None where nothing says which."""
    if not (members := torchmetrics_in(metric)):
        return [(key, value, _plain_mode(metric, key)) for key, value in _values(metric.compute())]
    # Collections rename their members' values in many ways, but hand on the very objects.
    origins: dict[int, tuple[Any, str | None]] = {}

    def watched(member: Any, own_compute: Callable[[], Any]) -> Any:
        result, mode = own_compute(), _mode_of(member)
        for key, value in _values(result):
            if key == "std" and hasattr(member, "num_bootstraps"):
                continue  # It is a spread, not a score.
            if mode is not None:
                origins[id(value)] = value, mode  # Holding the value keeps its id its own.
        return result

    with ExitStack() as stack:
        for member in members:
            stack.enter_context(replaced(member, compute=partial(watched, member, member.compute)))
        found = [*_values(metric.compute())]
    declared = _MODES.get(getattr(metric, "higher_is_better", None))
    unknown = None, None if metric is members[0] else declared
    return [(key, value, origins.get(id(value), unknown)[1]) for key, value in found]


def _values(result: Any, key: str | None = None) -> Iterator[tuple[str, Any]]:
    if not isinstance(result, Mapping):
        yield "value" if key is None else key, result
        return
    for name, part in result.items():
        yield from _values(part, str(name) if key is None else f"{key}_{name}")


def _plain_mode(metric: Any, key: str) -> str:
    member = dict(metric.items()).get(key) if hasattr(metric, "items") else metric
    return "max" if getattr(member, "higher_is_better", False) else "min"


def _mode_of(member: Any) -> str | None:
    if (declared := _MODES.get(member.higher_is_better)) is not None:
        return declared
    # torchmetrics' own wrappers keep the sense of what they wrap. Arithmetic on metrics may not.
    if not type(member).compute.__module__.startswith("torchmetrics.wrappers"):
        return None
    modes = {_mode_of(inner) for inner in _outermost(member)}
    return modes.pop() if len(modes) == 1 else None


def _outermost(wrapper: Any) -> Iterator[Any]:
    for child in wrapper.children():
        inside = torchmetrics_in(child)
        yield from [child] if inside and inside[0] is child else _outermost(child)
