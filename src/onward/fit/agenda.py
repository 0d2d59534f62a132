"""What falls due after a step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onward.conf import Cadence
from onward.state.progress import Progress
from onward.state.train_state import TrainState

NEVER = 2**63


@dataclass(frozen=True)
class Task:
    name: str
    """It is saved with a step that was left unfinished, so it never changes."""
    cadence: Callable[[], Cadence]
    """Asked each time, since a callback may change the config."""
    perform: Callable[[], None]


class Agenda:
    def __init__(self, tasks: list[Task], state: TrainState, progress: Progress) -> None:
        self._tasks, self._state, self._progress = tasks, state, progress
        self._next_step, self._by_epoch = 0, False

    def may_be_due(self) -> bool:
        """Most steps have nothing due, and this is all that they pay."""
        progress = self._progress
        return (
            self._state.step >= self._next_step
            or progress.reason is not None
            or (self._by_epoch and progress.ends_epoch)
        )

    def due_tasks(self) -> Iterator[Task]:
        """Each once, the earliest in the list first. A task that stops the run makes all due."""
        progress = self._progress
        done = progress.begin_tasks()
        while task := self._first_due(but=done):
            yield task
            done.append(task.name)
        progress.end_tasks()
        cadences, step = [task.cadence() for task in self._tasks], self._state.step
        self._by_epoch = "epoch" in cadences
        multiples = ((step // n + 1) * n for n in cadences if isinstance(n, int))
        self._next_step = min(multiples, default=NEVER)

    def _first_due(self, but: list[str]) -> Task | None:
        waiting = (task for task in self._tasks if task.name not in but)
        return next((task for task in waiting if self._progress.is_due(task.cadence())), None)
