"""Reading a log as TensorBoard does, which drops the steps that a later start has marked void."""

import logging

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def losses(folder):
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It announces what it drops.
    events = EventAccumulator(str(folder)).Reload()
    return [(event.step, event.value) for event in events.Scalars("loss")]
