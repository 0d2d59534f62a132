"""A tensor comes back laid out as it was, because kernels round by the layout."""

import numpy as np
import pytest
import torch
from round_trips import round_trip

GRID = torch.arange(120.0).view(2, 3, 4, 5)
VIEWS = {
    "transposed": GRID[0, 0].T,
    "channels_last": GRID.contiguous(memory_format=torch.channels_last),
    "channels_last with a 1x1 kernel": torch.ones(4, 3, 1, 1).to(memory_format=torch.channels_last),
    "gaps": GRID[:, 1:, ::2, 1],
    "a column": torch.arange(9000.0).view(9, 1000)[:, 7],
    "one row, transposed": GRID[0, 0, :1].T,
    "expanded": GRID[0, :, :1].expand(2, 3, 7, 5),
    "overlapping": torch.arange(9.0).unfold(0, 4, 1),
    "empty": torch.ones(0, 3).T,
    "complex128": GRID.to(torch.complex128).mT,
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_keeps_its_strides(tmp_path, name):
    loaded = round_trip(VIEWS[name], tmp_path)
    assert loaded.stride() == VIEWS[name].stride() and torch.equal(loaded, VIEWS[name])


def test_huge_gaps_are_narrowed_and_the_order_stays(tmp_path):
    sliver = torch.empty(3, 2**24)[:, :4].copy_(GRID[0, :, :, 0]).T
    loaded = round_trip(sliver, tmp_path)
    assert torch.equal(loaded, sliver) and loaded.stride() == (1, 5)


def test_many_slices_of_one_tensor_do_not_each_cost_all_of_it(tmp_path):
    columns = [*torch.ones(2, 2**20)[:, :100].T]
    loaded = round_trip(columns, tmp_path)
    assert all(map(torch.equal, loaded, columns))
    assert sum(column.untyped_storage().nbytes() for column in loaded) < 2**27


@pytest.mark.parametrize("axes", [(3, 2, 1, 0), (0, 2, 3, 1)])
def test_an_array_keeps_the_order_of_its_axes(tmp_path, axes):
    array = GRID.numpy().transpose(axes)
    loaded = round_trip(array, tmp_path)
    assert loaded.strides == array.strides and np.array_equal(loaded, array)
