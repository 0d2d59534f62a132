"""What all recorders share: when they are due, how they see the model, and where they write."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.checkpoint.naming import step_name
from onward.conf import Cadence
from onward.distributed import World
from onward.physics import checks
from onward.physics.output import check_formats, require_writers, write_fields
from onward.runfolder.folder import RunFolder
from onward.state.scoring import scoring
from onward.torchutil import rng
from onward.torchutil.modules import without_replica_wrapper

_SEED_PLACE = 1000  # among the hooks' seeds, and beyond those of the hooks themselves


class Recorder(Callback, ABC):
    """Every rank evaluates the whole record, so it is the same on any number; rank 0 writes."""

    _folder: str
    _cadence_key: str

    def __init__(
        self, every: Cadence | None, formats: Sequence[str], labels: Sequence[str] = ()
    ) -> None:
        self._every = every if every in (None, "epoch") else checks.whole(every, "every")
        self._formats, self._labels = check_formats(formats), labels
        self._recorded_step: int | None = None

    @abstractmethod
    def _record(self, run: Run, model: nn.Module) -> None: ...

    def on_fit_start(self, run: Run) -> None:
        self._recorded_step = None
        if run.run_dir is not None:
            require_writers(self._formats)

    def on_step_end(self, run: Run) -> None:
        if run.due(self._every or getattr(run.conf, self._cadence_key)):
            self._record_once(run)

    def on_fit_end(self, run: Run) -> None:
        """For a run that stopped early, and for a finished one that is started again."""
        self._record_once(run)

    def _record_once(self, run: Run) -> None:
        if self._recorded_step != run.step:
            self._recorded_step = run.step
            with observing(run) as model:
                self._record(run, model)

    def _write(self, run: Run, name: str, inputs: Tensor, values: Mapping[str, Tensor]) -> None:
        if run.run_dir is not None:
            stem = RunFolder(run.run_dir).results / self._folder / name / step_name(run.step)
            World.on_host().on_first(
                lambda: write_fields(stem, inputs, values, self._formats, self._labels)
            )


@contextmanager
def observing(run: Run) -> Iterator[nn.Module]:
    """The model as validation sees it, but with autograd, and seeded alike from any hook."""
    state = run.state
    with ExitStack() as stack:
        stack.enter_context(rng.preserved(run.device))
        rng.seed_all(rng.derive(run.conf.seed, rng.Purpose.HOOK, run.step, _SEED_PLACE), run.device)
        stack.enter_context(scoring(state))
        stack.enter_context(torch.enable_grad())
        yield without_replica_wrapper(state.model)
