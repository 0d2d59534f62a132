"""Putting a value through a checkpoint, and comparing what comes out."""

import numpy as np
import torch
import toy

from onward import TrainState


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return self.content

    def load_state_dict(self, content):
        self.content = content


def state_of(model, **extras):
    return TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1), extras=extras)


def round_trip(value, folder):
    state_of(toy.Dial(), box=Box(value)).save_checkpoint(folder / "saved")
    state = state_of(toy.Dial(), box=Box())
    state.restore_checkpoint(folder / "saved")
    return state.extras["box"].content


def exactly(value):
    """A form of `value` that is equal only for the same types and the same bits."""
    if isinstance(value, torch.Tensor):
        flat = (
            value.to_dense().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        )
        return (
            value.dtype,
            value.layout,
            value.shape,
            flat.view(torch.uint8).tolist() if flat.numel() else [],
        )
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), value if isinstance(value, set | frozenset) else repr(value)
