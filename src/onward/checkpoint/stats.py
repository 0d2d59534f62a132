"""The training record as checkpoints and exports hold it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

RECORD_KEYS = (
    "accum_video_sample_counter",
    "accum_image_sample_counter",
    "accum_iteration",
    "accum_train_in_hours",
)


def is_record(name: str) -> bool:
    """Whether that entry of a state dict is a buffer of the training record."""
    return name.rpartition(".")[2] in RECORD_KEYS


@dataclass(frozen=True)
class TrainingStats:
    """A model's training record: what has gone into it, over all the runs that trained it."""

    video_samples: int = 0
    """How many videos it has been trained on."""
    image_samples: int = 0
    """How many images it has been trained on."""
    iterations: int = 0
    """How many updates have been applied."""
    training_hours: float = 0.0
    """The wall-clock time that the training has taken."""

    @classmethod
    def from_buffers(cls, buffers: Mapping[str, Any]) -> Self:
        """Read the record from a dict with the names of the buffers of `WeightTrainingStat`."""
        videos, images, iterations, hours = (buffers[key] for key in RECORD_KEYS)
        return cls(int(videos), int(images), int(iterations), float(hours))

    def to_buffers(self) -> dict[str, float]:
        """The record under the names of the buffers of `WeightTrainingStat`."""
        return dict(zip(RECORD_KEYS, vars(self).values(), strict=True))

    def to_metadata(self) -> dict[str, str]:
        """The record as `to_buffers` gives it, but in strings, for a safetensors header."""
        return {key: repr(value) for key, value in self.to_buffers().items()}
