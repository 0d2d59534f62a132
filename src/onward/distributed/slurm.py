"""Running under SLURM."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def as_job(run_dir: object) -> Iterator[None]:
    """Around a whole fit, on every rank."""
    yield
