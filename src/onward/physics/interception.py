"""Stepping in wherever a user's code hands a tensor to torch, by whatever name it holds that."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Intercepting(TorchFunctionMode):
    """While it is active, torch's functions get `replace(tensor)` in place of each tensor."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = {name: self._visit(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._visit, args), **named)

    def _visit(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._visit, value))
        return self._replace(value) if isinstance(value, Tensor) else value
