"""The paths that only a GPU takes. Run them with `make test-gpu`."""

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and the option --gpu")
    yield
    torch.cuda.set_sync_debug_mode("default")
    torch.use_deterministic_algorithms(False)
    torch.autograd.set_multithreading_enabled(True)
