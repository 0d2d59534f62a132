"""What a check found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    """The first thing that two runs of a job disagree on."""

    run: str
    """Which run differs from the straight one: "repeated" or "restarted"."""
    step: int
    """Steps count from 1, so 0 is the state before training."""
    kind: str
    """One of "batch", "loss", "gradient", "optimizer setting", "model tensor", "optimizer state",
    "saved state", "validation batch", "logged value", "scheduler" and "warning"."""
    name: str
    """Which one of that kind, such as a tensor's name or a logged key."""
    expected: str
    """In the straight run: a number, or a tensor's dtype, shape and hash."""
    found: str
    """The same in the other run."""
    cause: str
    """The likely cause, and its remedy."""


@dataclass(frozen=True)
class Report:
    """What `check` found. Printing it gives the text of `onward check`."""

    steps: int
    """How many steps were compared."""
    restart_step: int
    """The step after which the job was restarted."""
    difference: Difference | None
    """The first difference between the runs, or None if they agree."""
    notes: tuple[str, ...] = ()
    """The job's warnings, what was left out, and what may matter later in the run."""

    @property
    def ok(self) -> bool:
        """Whether all the runs gave the same bits."""
        return self.difference is None

    def __str__(self) -> str:
        restart = f"a restart after step {self.restart_step}"
        if (found := self.difference) is None:
            lines = [f"Passed: {self.steps} steps gave the same bits twice, and with {restart}."]
        else:
            when = f"at step {found.step}" if found.step else "before the first step"
            lines = [
                "Failed: two straight runs of the job differ."
                if found.run == "repeated"
                else f"Failed: the job repeats, but {restart} changes it.",
                f"First difference: {when}, the {found.kind} {found.name}",
                f"  straight   {found.expected}",
                f"  {found.run:9}  {found.found}",
                f"Likely cause: {found.cause}",
            ]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
