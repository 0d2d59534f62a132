"""Keeping the kernels that torch.compile gives a batch independent of the process's past.

By default torch compiles for the first shape that it sees, and at the second shape it makes one
kernel for all sizes. That kernel is tuned to the size that happened to come second, and then takes
over the first shape too. A resumed process meets the shapes in another order, so it would add up
in another order. A graph for one fixed shape is the same whenever it is compiled.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from onward.errors import OnwardWarning, warn
from onward.torchutil.private import Compilation, watching_compilations

STATIC_GRAPHS = 8
"""For each function. Training and validation, each with a short last batch, take four."""
_TORCHS_LIMIT = 8

_config: Any = torch.compiler.config
_active = ContextVar("static_shapes", default=False)

_NO_PROMISE = "so a resumed run may differ in its last bits from an unbroken one."
_ADVICE = (
    "For equal bits, pad batches to a few shapes, and keep numbers that change in tensors. If that "
    "leaves many shapes, compile with dynamic=False and raise "
    "torch.compiler.config.recompile_limit. TORCH_LOGS=recompiles shows what changes."
)
_ASKED_FOR = (
    "torch.compile was asked for dynamic shapes. Such a kernel is tuned to the first size that a "
    f"process meets, {_NO_PROMISE} For equal bits, leave out dynamic=True and mark_dynamic, and "
    "pad batches to a few shapes."
)
_EVER_CHANGING = (
    "A compiled function keeps meeting new shapes or values, so from here on it gets dynamic "
    f"kernels. Those depend on what a process has met before, {_NO_PROMISE} {_ADVICE}"
)
_AT_THE_LIMIT = (
    "A compiled function has reached torch's limit of recompilations. Whatever else it meets runs "
    f"uncompiled, {_NO_PROMISE} {_ADVICE}"
)
_RESET = (
    "torch.compiler.reset() was called during the fit. After that, a compiled function may have "
    f"got dynamic kernels, {_NO_PROMISE} For equal bits, reset the compiler only between fits."
)


@contextmanager
def static_shapes() -> Iterator[None]:
    """Inside the block each shape gets a graph of its own. Where that can't hold, it warns once."""
    if _active.get():  # A callback is fitting something else.
        yield
        return
    policy, token = _Policy(), _active.set(True)
    try:
        with watching_compilations(policy.around, otherwise=_always_static) as was_reset:
            yield
            if was_reset() and policy.graphs:
                policy.warn_once(_RESET)
    finally:
        _active.reset(token)
    if policy.raised is not None:
        raise policy.raised


def _always_static() -> AbstractContextManager[None]:
    """For a torch that doesn't tell when it compiles. At its limit, it warns by itself."""
    limit = _config.recompile_limit + STATIC_GRAPHS
    patch: AbstractContextManager[None] = _config.patch(
        automatic_dynamic_shapes=False, recompile_limit=limit
    )
    return patch


class _Policy:
    def __init__(self) -> None:
        self.graphs = Counter[str]()
        self._warned = False
        self.raised: OnwardWarning | None = None
        """A warning that a filter has made an error. Raising it inside torch would break torch."""

    @contextmanager
    def around(self, compilation: Compilation) -> Iterator[None]:
        self.graphs[compilation.function] += 1
        # dynamic=False and dynamic=True show as these two settings, and are the user's choice.
        automatic = _config.automatic_dynamic_shapes and _config.assume_static_by_default
        is_few = self.graphs[compilation.function] <= STATIC_GRAPHS
        # A limit that the user has set for this function alone can't be raised.
        has_room = compilation.earlier + 2 < _config.recompile_limit
        static = automatic and is_few and has_room
        with _config.patch(automatic_dynamic_shapes=False) if static else nullcontext():
            yield
        if static:
            # For good, since these graphs stay in torch's cache after the fit. They must not use up
            # the recompilations that the program would have had without them.
            needed = compilation.earlier + 1 + _TORCHS_LIMIT
            _config.recompile_limit = max(_config.recompile_limit, needed)
        if automatic and not static and compilation.earlier:
            self.warn_once(_EVER_CHANGING)
        elif compilation.is_dynamic:
            self.warn_once(_ASKED_FOR)
        elif compilation.earlier + 1 >= _config.recompile_limit:
            self.warn_once(_AT_THE_LIMIT)

    def warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            try:
                warn(message)
            except OnwardWarning as error:
                self.raised = error
