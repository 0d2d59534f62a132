"""A loss function and optimizers that meet DTensors, made to behave as with plain tensors."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from onward.distributed import is_sharded
from onward.torchutil import private_meshes
from onward.torchutil.graph import nodes_behind
from onward.torchutil.optimizers import parameters_of
from onward.torchutil.tree import map_tensors

# Between cross_entropy's two halves, for logits of more than two dimensions and under autocast.
_RESHAPING = ("View", "UnsafeView", "Reshape", "Clone", "ToCopy")
_hooks: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


class TensorParallelLoss:
    """The loss and its figures become plain tensors. The "outputs" may be large, and stay as they
    are until someone asks for them."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self.on_batch: Callable[[Any], None] | None = None

    def __call__(self, model: Any, batch: Any) -> Any:
        if self.on_batch is not None:
            self.on_batch(batch)
        result = self.function(model, batch)
        if isinstance(result, Mapping) and "loss" in result:
            result = {key: it if key == "outputs" else whole(it) for key, it in result.items()}
            _carry_loss_parallel_over(result["loss"])
        elif isinstance(result, Tensor):
            _carry_loss_parallel_over(result := whole(result))
        return result


def whole(tree: Any) -> Any:
    """With each DTensor in full. All ranks of its mesh must call this."""

    def in_full(tensor: Any) -> Tensor:
        return private_meshes.arrived(tensor.full_tensor() if is_sharded(tensor) else tensor)

    return map_tensors(tree, in_full)


def _carry_loss_parallel_over(loss: Any) -> None:
    """What ran inside `loss_parallel()` must have its backward pass there too, and by then the loss
    function has left its block."""
    if getattr(loss, "grad_fn", None) is None or private_meshes.loss_parallel_is_on():
        return
    for node in nodes_behind(loss):
        if not node.name().startswith("NllLoss"):
            continue
        earlier = node.next_functions[0][0]
        while earlier is not None and earlier.name().startswith(_RESHAPING):
            earlier = earlier.next_functions[0][0]
        is_log_softmax = earlier is not None and earlier.name().startswith("LogSoftmax")
        if is_log_softmax and private_meshes.ran_in_loss_parallel(earlier):
            _in_loss_parallel(node)
            _in_loss_parallel(earlier)


def _in_loss_parallel(node: Any) -> None:
    from torch.distributed.tensor.parallel import loss_parallel

    def enter(_: Any) -> None:
        if not private_meshes.loss_parallel_is_on():
            stack.enter_context(loss_parallel())

    stack = ExitStack()
    node.register_prehook(enter)
    node.register_hook(lambda *_: stack.close())


def allow_plain_beside_parts(optimizers: Iterable[Any]) -> None:
    """torch's foreach and fused steps, of which the first is the default on a GPU, refuse a list
    of both kinds unless they are told that the plain tensors are the same on all ranks."""
    for optimizer in optimizers:
        is_mixed = len({*map(is_sharded, parameters_of(optimizer))}) > 1
        if is_mixed and isinstance(optimizer, torch.optim.Optimizer):
            # An earlier fit's hooks, unless a replay has undone them.
            for handle in _hooks.pop(optimizer, ()):
                handle.remove()
            with suppress(AttributeError):  # A wrapper may never have called torch's constructor.
                _step_with_replication(optimizer)


def _step_with_replication(optimizer: Any) -> None:
    from torch.distributed.tensor.experimental import implicit_replication

    stack = ExitStack()
    _hooks[optimizer] = [
        optimizer.register_step_pre_hook(lambda *_: stack.enter_context(implicit_replication())),
        optimizer.register_step_post_hook(lambda *_: stack.close()),
    ]
