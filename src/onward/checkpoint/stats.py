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
    return name.rpartition(".")[2] in RECORD_KEYS


@dataclass(frozen=True)
class TrainingStats:
    """Samples and applied updates that went into a model, and the wall-clock time they took."""

    video_samples: int = 0
    image_samples: int = 0
    iterations: int = 0
    training_hours: float = 0.0

    @classmethod
    def from_buffers(cls, buffers: Mapping[str, Any]) -> Self:
        videos, images, iterations, hours = (buffers[key] for key in RECORD_KEYS)
        return cls(int(videos), int(images), int(iterations), float(hours))

    def to_buffers(self) -> dict[str, float]:
        return dict(zip(RECORD_KEYS, vars(self).values(), strict=True))

    def to_metadata(self) -> dict[str, str]:
        """The record for a safetensors header, under the names of the buffers."""
        return {key: repr(value) for key, value in self.to_buffers().items()}
