"""Walking autograd's graph."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensor: Tensor) -> Iterator[Any]:
    """Each node that its backward pass would reach, once."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [child for child, _ in node.next_functions]
