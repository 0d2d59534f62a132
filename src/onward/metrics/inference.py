"""Token counts and throughput of text generation."""

import time
from typing import Any

import torch

from onward.metrics.base import Metric


class InferStats(Metric):
    """Counts the tokens and the throughput of text generation.

    It takes outputs that have an `id` and a `usage`, such as a `Chunk` or the openai client's.
    A later output with the same id replaces the earlier one, so the chunks of a stream can be
    passed as they come; one without usage changes no count of tokens. `runtime` is in seconds,
    from the creation or the last `reset` to the last `update`.
    """

    usage: dict[Any, tuple[int, int]]
    prompt_tokens: int
    generated_tokens: int
    samples: int
    runtime: float

    def __init__(self, device: torch.device | str | None = None, group: Any = None) -> None:
        super().__init__(device, group)
        # Ids stay with their rank: two ranks may well both count from 0.
        self.add_state("usage", {})
        for name in ("prompt_tokens", "generated_tokens", "samples"):
            self.add_state(name, 0, reduce="sum")
        self.add_state("runtime", 0.0, reduce="max")
        self._started = time.perf_counter()

    def reset(self) -> None:
        """Forget all outputs, and start the clock again."""
        super().reset()
        self._started = time.perf_counter()

    def update(self, output: Any) -> None:
        """Count an output, a chunk of one, or an event of the openai client's streams."""
        self.runtime = time.perf_counter() - self._started
        if hasattr(output, "type") and not hasattr(output, "id"):
            # An event, of the Responses API or of `chat.completions.stream()`.
            output = getattr(output, "response", None) or getattr(output, "chunk", None)
            if output is None:
                return
        usage = getattr(output, "usage", None)
        if usage is None and output.id in (None, ""):  # Some servers open a stream with these.
            return
        before = now = self.usage.get(output.id, (0, 0))
        if hasattr(usage, "input_tokens") and not hasattr(usage, "prompt_tokens"):
            now = (usage.input_tokens, usage.output_tokens)  # type: ignore[union-attr]
        elif usage is not None:
            now = (usage.prompt_tokens, usage.completion_tokens)
        now = self.usage[output.id] = (int(now[0] or 0), int(now[1] or 0))
        self.prompt_tokens += now[0] - before[0]
        self.generated_tokens += now[1] - before[1]
        self.samples = len(self.usage)

    def compute(self) -> dict[str, Any]:
        """Return `num_prompt_tokens`, `num_generated_tokens`, `num_samples`, `runtime`, `samples/s`
        and `tokens/s`, over all ranks."""
        per_second = 1 / self.runtime if self.runtime else 0.0
        return {
            "num_prompt_tokens": self.prompt_tokens,
            "num_generated_tokens": self.generated_tokens,
            "num_samples": self.samples,
            "runtime": self.runtime,
            "samples/s": self.samples * per_second,
            "tokens/s": self.generated_tokens * per_second,
        }
