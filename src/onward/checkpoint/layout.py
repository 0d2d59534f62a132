"""The dtypes and shapes of a state dict, and how those of two differ."""

from collections.abc import Mapping
from typing import Any

import torch

from onward.checkpoint.codec import dtype_name

Layout = Mapping[str, tuple[str, list[int]] | None]


def layout(state: Mapping[str, Any]) -> Layout:
    return {
        name: (dtype_name(value.dtype), [*value.shape]) if isinstance(value, torch.Tensor) else None
        for name, value in state.items()
    }


def layout_differences(saved: Layout, now: Layout, *, dtypes: bool = True) -> list[str]:
    def shown(entry: tuple[str, list[int]] | None) -> str:
        return "no tensor" if entry is None else f"{entry[0] + ' ' if dtypes else ''}{entry[1]}"

    return [
        *(f"{name} was saved but is not in the model" for name in saved if name not in now),
        *(f"{name} is in the model but was not saved" for name in now if name not in saved),
        *(
            f"{name} was saved as {shown(saved[name])} but is now {shown(now[name])}"
            for name in now
            if name in saved and shown(saved[name]) != shown(now[name])
        ),
    ]
