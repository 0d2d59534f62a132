"""The training record: how much training has gone into a model's weights."""

from abc import ABC
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from onward.checkpoint.stats import RECORD_KEYS, TrainingStats
from onward.torchutil.private import FixedDtypes

_NANOSECONDS_PER_HOUR = 3600 * 10**9


class WeightTrainingStat(FixedDtypes, ABC):
    """A base class for models that carry their training record in their `state_dict`.

    The record is four buffers, which count the videos, the images, the applied updates and the
    hours. A loss function reports what its batch holds under "num_images" and "num_videos".
    """

    accum_video_sample_counter: torch.Tensor
    accum_image_sample_counter: torch.Tensor
    accum_iteration: torch.Tensor
    accum_train_in_hours: torch.Tensor

    def __init__(self) -> None:
        if type(self) is WeightTrainingStat:
            raise TypeError("WeightTrainingStat is abstract: let your model inherit from it.")
        super().__init__()
        for key in RECORD_KEYS[:3]:
            self.register_buffer(key, torch.zeros((), dtype=torch.int64))
        self.register_buffer(RECORD_KEYS[3], torch.zeros((), dtype=torch.float32))

    def get_training_stats(self) -> TrainingStats:
        """The training that has gone into this model's weights, as its buffers hold it."""
        return TrainingStats.from_buffers({key: getattr(self, key) for key in RECORD_KEYS})

    def _fixed_buffers(self) -> tuple[str, ...]:
        return RECORD_KEYS  # bfloat16 can't hold 513.


class Record:
    """A model's record, counted in integers and mirrored to its buffers if it has them.

    The buffers can't do the counting: at 512 hours, float32 doesn't notice a tenth of a second.
    """

    def __init__(self, model: nn.Module) -> None:
        # A frozen part, such as a pretrained tokenizer, has a history of its own.
        carriers = (
            module
            for module in model.modules()
            if isinstance(module, WeightTrainingStat)
            and (module is model or any(p.requires_grad for p in module.parameters()))
        )
        self._carrier = next(carriers, None)
        self.video_samples = self.image_samples = self.iterations = self.nanoseconds = 0
        self.adopt_buffers()

    @property
    def stats(self) -> TrainingStats:
        hours = self.nanoseconds / _NANOSECONDS_PER_HOUR
        return TrainingStats(self.video_samples, self.image_samples, self.iterations, hours)

    def add(
        self, *, iterations: int = 0, images: int = 0, videos: int = 0, seconds: float = 0.0
    ) -> None:
        """Count more training. The Trainer calls this after each step; so can your own loop."""
        self.iterations += iterations
        self.image_samples += images
        self.video_samples += videos
        self.nanoseconds += round(seconds * 1e9)
        if self._carrier is not None:
            self._publish()

    def set(self, stats: TrainingStats) -> None:
        self.video_samples, self.image_samples = stats.video_samples, stats.image_samples
        self.iterations = stats.iterations
        self.nanoseconds = round(stats.training_hours * _NANOSECONDS_PER_HOUR)
        self._publish()

    def adopt_buffers(self) -> None:
        """Take over a record that was loaded into the model behind this object's back."""
        if self._carrier is None or self._carrier.accum_iteration.is_meta:
            return
        found, counted = self._carrier.get_training_stats(), self.stats
        if found != replace(counted, training_hours=float(np.float32(counted.training_hours))):
            self.set(found)

    def _publish(self) -> None:
        if self._carrier is not None:
            for key, value in self.stats.to_buffers().items():
                getattr(self._carrier, key).fill_(value)

    def state_dict(self) -> dict[str, int]:
        return {name: count for name, count in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        vars(self).update({name: state[name] for name in self.state_dict()})
        self._publish()
