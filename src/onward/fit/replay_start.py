"""Finding what a past step can be redone from."""

from dataclasses import dataclass
from pathlib import Path

from onward.errors import CheckpointError, InputError, some
from onward.fit.folder_start import own_checkpoints
from onward.runfolder.folder import RunFolder
from onward.runfolder.lineage import read_lineage
from onward.runfolder.trace import read_row
from onward.status.run import status_of


@dataclass(frozen=True)
class ReplayStart:
    checkpoint: Path | None
    """None stands for the job as it is built."""
    initial_weights: str | None = None

    def require_weights(self, digest: str) -> None:
        if digest != self.initial_weights:
            raise CheckpointError(
                "No checkpoint comes before this step, so it is redone from the run's start. But "
                "this job has other initial weights. Build it as the run was built, after "
                "setup(conf), and on as many ranks if it is sharded."
            )


def find_start(folder: RunFolder, step: int, state_at: int) -> ReplayStart:
    """`state_at` is the step at which the job's own state stands."""
    status = status_of(folder)
    last = status.step + (status.state == "failed")  # The step that it failed in has run too.
    if step > last and read_row(folder.path, step) is None:
        raise InputError(
            f"Step {step} never ran: the run in {folder.path} is at step {status.step}."
        )
    for branching in (lineage := read_lineage(folder.path)):
        if step <= branching.step:
            raise InputError(f"Step {step} came before a fork. Replay it in {branching.parent}.")
    own = own_checkpoints(folder)
    earlier = {saved: path for saved, path in own.items() if saved < step}
    if (found := folder.store.newest_sound(found=earlier)) is not None:
        return ReplayStart(found[0])

    # The start serves as long as the first checkpoint is there, so the way from it is never long.
    starts = [attempt for attempt in status.attempts if attempt.initial_weights and not lineage]
    first_saved = min((saved for a in status.attempts for saved in a.checkpoints), default=None)
    usable = starts and starts[-1].first_step < step and first_saved in (None, *own)
    if usable and starts[-1].first_step == state_at:
        return ReplayStart(None, starts[-1].initial_weights)
    left = f"those of the steps {some(own, 12)}" if own else "none"
    remedy = (
        "A Trainer that hasn't trained yet can redo it from the start."
        if usable
        else f"The same job in another run_dir repeats the run: give it keep_every={step - 1 or 1}."
    )
    raise CheckpointError(
        f"No checkpoint before step {step} is left in {folder.path}, which has {left}. {remedy}"
    )
