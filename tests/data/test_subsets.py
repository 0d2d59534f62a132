"""A Subset of tensors, which is gathered directly, means what it means to torch."""

import pytest
import torch
import toy
from torch.utils.data import Subset, TensorDataset

VALUES = torch.arange(10.0)


def batches_of(data):
    seen = []

    def loss_fn(model, batch):
        (values,) = batch if isinstance(batch, list) else [batch]
        seen.append(values.tolist())
        return model(values)

    toy.dial(data, loss_fn, max_epochs=1, batch_size=len(data)).fit()
    return seen


@pytest.mark.parametrize("dataset", [VALUES, TensorDataset(VALUES)])
def test_negative_indices_count_from_the_end(dataset):
    (batch,) = batches_of(Subset(Subset(dataset, [-10, 3, -1, 5]), [0, -2, -3]))
    assert sorted(batch) == [0, 3, 9]


@pytest.mark.parametrize("dataset", [VALUES, TensorDataset(VALUES)])
@pytest.mark.parametrize("index", [10, -11])
def test_an_index_past_either_end_is_an_error_and_not_another_example(dataset, index):
    with pytest.raises(IndexError) as raised:
        batches_of(Subset(dataset, [4, index]))
    assert f"example 1 (index {index} of the Tensor" in raised.value.__notes__[0]
