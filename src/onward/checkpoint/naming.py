"""How a step appears in the name of a checkpoint or a result."""

import re

STEP_NAME = re.compile(r"step-([0-9]{9,18})")


def step_name(step: int) -> str:
    """Padded, so that the names sort as the steps do."""
    return f"step-{step:09d}"
