"""Signs of progress from work that may take long, for the watchdog of `hang_timeout_minutes`."""

beats = 0
"""How often `beat` has been called. The watchdog only looks whether it changes."""
stacks_descriptor = 2
"""Where a data worker writes its stacks when it is asked to. A forked one inherits this."""


def beat() -> None:
    global beats
    beats += 1
