"""What falls due after a step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from onward.conf import Cadence
from onward.fit.plan import Plan
from onward.state.progress import Progress

_NEVER = 2**63


@dataclass(frozen=True)
class Task:
    name: str
    """It is saved with a step that was left unfinished, so it never changes."""
    cadence_key: str
    """Where the Plan has its cadence, such as "conf.summary_freq". A callback may change that at
    any step. With a cadence of None, the task is due only after the last step."""
    perform: Callable[[], None]


class Agenda:
    def __init__(self, tasks: list[Task], plan: Plan, progress: Progress) -> None:
        self._tasks, self._plan, self._progress = tasks, plan, progress
        self._read_cadences = attrgetter(*(task.cadence_key for task in tasks))
        self._next_step, self._by_epoch = 0, False
        self._cadences: object = None
        """Those from which the next step with a task was worked out."""

    def may_be_due(self) -> bool:
        """Most steps have nothing due, and this is all that they pay."""
        plan, progress = self._plan, self._progress
        return (
            plan.state.step >= self._next_step
            or progress.reason is not None
            or (self._by_epoch and progress.ends_epoch)
            or self._read_cadences(plan) != self._cadences
        )

    def due_tasks(self) -> Iterator[Task]:
        """Each once, the earliest in the list first. A task that stops the run makes all due."""
        progress = self._progress
        done = progress.begin_tasks()
        while task := self._first_due(but=done):
            yield task
            done.append(task.name)
        progress.end_tasks()
        self._find_next_step()

    def _find_next_step(self) -> None:
        cadences, step = [*map(self._cadence_of, self._tasks)], self._plan.state.step
        multiples = ((step // n + 1) * n for n in cadences if isinstance(n, int))
        self._next_step, self._by_epoch = min(multiples, default=_NEVER), "epoch" in cadences
        self._cadences = self._read_cadences(self._plan)

    def _cadence_of(self, task: Task) -> Cadence:
        cadence: Cadence | None = attrgetter(task.cadence_key)(self._plan)
        return cadence or _NEVER

    def _first_due(self, but: list[str]) -> Task | None:
        waiting = (task for task in self._tasks if task.name not in but)
        return next((t for t in waiting if self._progress.is_due(self._cadence_of(t))), None)
