"""What the step needs to know about torch's optimizers."""

import inspect
import sys
from functools import partial
from typing import Any

import torch

_torch_optimizer = sys.modules[torch.optim.Optimizer.__module__]


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


class Update:
    """Calls `optimizer.step()`.

    torch wraps that method to run hooks and to label it for the profiler, and on a small model the
    label costs a tenth of the whole step. So while there are no hooks and no profiler, this goes
    past that wrapper, and past the one that turns gradients off and keeps torch.compile out.
    Whatever else anyone has put around the method is left in place.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._inner: Any = None
        self._patch = vars(optimizer).get("step")
        method = type(optimizer).step
        if not _defined_in(method, "Optimizer.profile_hook_step."):
            return
        # A scheduler's patch only notes that the method was called.
        if self._patch is None or (
            _defined_in(self._patch, "LRScheduler.") and self._patch.__wrapped__ is method
        ):
            self._hooks = (
                getattr(optimizer, "_optimizer_step_pre_hooks", True),
                getattr(optimizer, "_optimizer_step_post_hooks", True),
                getattr(_torch_optimizer, "_global_optimizer_pre_hooks", True),
                getattr(_torch_optimizer, "_global_optimizer_post_hooks", True),
            )
            self._inner = method.__wrapped__
            plain = not optimizer.defaults.get("differentiable", True)
            if plain and _defined_in(self._inner, "_use_grad_for_differentiable."):
                self._inner = partial(_without_gradients, self._inner.__wrapped__)

    def apply(self) -> None:
        optimizer = self._optimizer
        if (
            self._inner is None
            or any(self._hooks)
            or torch.autograd.profiler._is_profiler_enabled
            or optimizer.__dict__.get("step") is not self._patch
        ):
            optimizer.step()
        else:
            optimizer._opt_called = True
            self._inner(optimizer)


def _without_gradients(step: Any, optimizer: Any) -> None:
    before = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        step(optimizer)
    finally:
        torch._C._set_grad_enabled(before)


def _defined_in(function: Any, scope: str) -> bool:
    return inspect.isfunction(function) and function.__code__.co_qualname.startswith(scope)
