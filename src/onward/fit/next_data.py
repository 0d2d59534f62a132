"""The data that comes next: waiting for it, and its fingerprint. With that, a resume that redoes no
step still notices that its data has changed."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from onward.callbacks.dispatch import Hooks
from onward.data.batching import Microbatches, StepData
from onward.data.feed import Feed, is_prefetched_on, steps_on
from onward.data.loading.lookahead import Load, Lookahead
from onward.data.settings import DataSettings
from onward.distributed import World
from onward.fit.data_wait import DataHung, DataWait
from onward.fit.plan import Plan
from onward.state.progress import Progress
from onward.torchutil.tree import digest, leaves

_SUMMED_ELEMENTS = 4096

Loaded = TypeVar("Loaded")
Fingerprint = dict[str, Any] | None
"""Of a rank's first microbatch: its "place" in the step, its "bits" and a "sum". Also the
"settings" of the dataset that the run has changed, if any."""


class NextData:
    def __init__(
        self,
        plan: Plan,
        feed: Feed,
        progress: Progress,
        hooks: Hooks,
        position: Any,
        settings: DataSettings | None,
        wait: DataWait,
    ) -> None:
        """`settings` are needed where a callback of the user's has `on_batch_start`."""
        self._progress, self._data, self._can_go_back = progress, plan.data, feed.can_go_back
        self._settings, self._watching = settings, ExitStack()
        self._read_ahead = bool(feed.workers) or is_prefetched_on(plan.device)
        self._hook_first = hooks.is_overridden_by_user("on_batch_start")
        last = progress.max_steps
        if last is not None and plan.run_dir is not None and feed.can_go_back:
            last += 1  # A finished run may be given more steps.
        self._steps = Lookahead(steps_on(plan.device, feed, plan.state.step, last, position))
        self._hooks, self._wait, self._world = hooks, wait, World.on_host()
        self._may_hang, self._has_hung = not feed.gives_host_tensors, False
        self._loads_early = self._read_ahead or not _loading_may_change_state(plan, hooks)

    def __iter__(self) -> Iterator[StepData]:
        """Raises DataHung, on every rank, if the job must leave and a rank's data doesn't come."""
        return self._once_arrived() if self._may_hang else iter(self._steps)

    def _once_arrived(self) -> Iterator[StepData]:
        """A step begins only when all ranks have its data. Until then the last one can be saved."""
        steps = iter(self._steps)
        while True:
            self._hooks.note_loading()
            if self._loads_early and not self._may_yet_change():
                self._patiently(partial(self._peek, keep=True))
            else:
                self._patiently(self._steps.reach)
            if self._world.any(self._has_hung):
                raise DataHung
            if (data := next(steps, None)) is None:
                return
            yield data

    def _patiently(self, load: Callable[[], Loaded]) -> Loaded | None:
        try:
            return None if self._has_hung else self._wait(load)
        except DataHung:
            self._has_hung = True
            return None

    def _peek(self, *, keep: bool) -> Microbatches:
        if (data := self._steps.reach()) is None:
            return []
        with self._progress.looking_at(data):
            return self._steps.peek(keep=keep)

    def _may_yet_change(self) -> bool:
        """Whether a callback that may change the dataset comes before the step's own loading."""
        return not self._read_ahead and (self._hook_first or self._progress.tasks_done is not None)

    def fingerprint(self) -> Fingerprint:
        # The script may go on reading a stream's source, and a new epoch may take long to open.
        in_the_way = self._progress.ends_epoch or not self._can_go_back
        if self._progress.reason is not None and self._data.is_stream and in_the_way:
            return None
        changes = self._settings.changes() if self._settings and self._may_yet_change() else {}
        peek = partial(self._peek, keep=not self._may_yet_change())
        found = _fingerprint(self._patiently(peek) or [])
        return found | {"settings": changes} if found and changes else found

    def check(
        self, saved: Fingerprint, world: World, *, exactly: bool, on_change: Callable[[], None]
    ) -> None:
        """Unless the bits are promised `exactly`, the data may differ by rounding."""
        if not world.any(saved is not None):
            return
        now = self.fingerprint()
        if not world.any(differs := _differ(saved, now, exactly)):
            return
        if not self._may_yet_change():
            on_change()
            return
        assigned = set[str]()
        if self._settings is not None:
            noticing = self._settings.noticing_assignments((saved or {}).get("settings", {}))
            assigned = self._watching.enter_context(noticing)

        def look_again(load: Load) -> Microbatches:
            self._watching.close()
            microbatches = load()
            # If a callback has set the data since, it may have been different at the save too.
            was_set = assigned or _differ(now, _fingerprint(microbatches), exactly=True)
            if world.any(differs and not was_set):
                on_change()
            return microbatches

        self._steps.wrap_next(look_again)

    def close(self) -> None:
        self._watching.close()
        self._steps.close()


def _loading_may_change_state(plan: Plan, hooks: Hooks) -> bool:
    """Whether loading may change what a checkpoint holds, as when a dataset's generator is among
    the extras. Once some of a step is loaded, the step before it can then no longer be saved."""
    if any(not isinstance(extra, torch.nn.Module) for extra in plan.state.extras.values()):
        return True
    saving = [getattr(hook, "__self__", hook) for hook in hooks.overridden["on_checkpoint_save"]]
    return not _with_its_parts(plan.data.dataset).isdisjoint(
        part for callback in saving for part in _with_its_parts(callback)
    )


def _with_its_parts(owner: object) -> set[int]:
    parts = getattr(owner, "__dict__", {}).values()
    return {
        id(it) for it in (owner, *parts) if not isinstance(it, int | float | str | tuple | None)
    }


def _fingerprint(microbatches: Microbatches) -> Fingerprint:
    if (first := next(iter(microbatches), None)) is None:
        return None
    # An object that moves itself to a device, such as a graph, holds its tensors as attributes.
    named = [
        pair
        for path, node in leaves(first.batch)
        for pair in leaves(vars(node) if _is_graph(node) else node, path)
    ]
    # Keys that come from a set have another order in each process.
    parts = [leaf for _, leaf in sorted(named, key=lambda pair: pair[0])]
    # Beside numbers, strings are labels, such as paths that differ from machine to machine.
    parts = [part for part in parts if not isinstance(part, str | None)] or parts
    total = sum(_sum(leaf) * (1 + index / len(parts)) for index, leaf in enumerate(parts))
    return {"place": [first.offset, first.size], "bits": digest(parts), "sum": total}


def _is_graph(node: Any) -> bool:
    return hasattr(node, "to") and hasattr(node, "__dict__") and not torch.is_tensor(node)


def _sum(leaf: Any) -> float:
    """A number that rounding hardly moves, and that other values or another order do."""
    if isinstance(leaf, np.ndarray | np.number | int | float):
        leaf = np.asarray(leaf)
        leaf = torch.from_numpy(leaf.astype(float)) if leaf.dtype.kind in "biuf" else None
    dense = torch.is_tensor(leaf) and leaf.layout == torch.strided
    if not dense or leaf.is_nested or leaf.is_quantized:
        return 0.0
    flat = leaf.detach().flatten()[:: leaf.numel() // _SUMMED_ELEMENTS | 1].cpu()
    sizes = (flat.abs() if flat.is_complex() else flat).double().nan_to_num(0, 0, 0).abs().log1p()
    return float(sizes @ torch.linspace(1, 2, len(sizes), dtype=torch.float64, device="cpu"))


def _differ(saved: Fingerprint, now: Fingerprint, exactly: bool) -> bool:
    if saved is None or now is None or saved["place"] != now["place"]:
        return False
    if exactly:
        return bool(saved["bits"] != now["bits"])
    return not math.isclose(saved["sum"], now["sum"], rel_tol=1e-5)
