"""The contract between a model that writes text and whoever asks it to.

`Job.generate(requests)` gets one batch of requests, with the model in eval mode and gradients off.
It yields chunks as the text appears, those of different requests in any order. A request's texts
join up to its sample, and its last chunk, and no other, has a `finish_reason`. All randomness
comes from each request's own `seed`, so that a sample doesn't depend on the rest of its batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Protocol

import torch

from onward.checks import whole_number
from onward.errors import InputError, some
from onward.state.train_state import TrainState
from onward.torchutil.modules import evaluating

__all__ = ["Chunk", "Generate", "Request", "Usage", "stream"]

MAX_TOKENS = 10**6


@dataclass(frozen=True)
class Request:
    """One sample to write.

    Args:
        id: names the request in its chunks.
        prompt: the text to go on from, or to answer.
        max_tokens: the most tokens to add to the prompt.
        temperature: divides the logits. At 0 the likeliest token is taken.
        top_k: draw only from this many of the likeliest tokens.
        top_p: then draw only from the fewest tokens that hold this much of the probability.
        seed: decides all of this sample's random draws.
    """

    id: int
    prompt: str = ""
    _: KW_ONLY
    max_tokens: int = 200
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        def check_whole(key: str, least: int, most: int | None = None) -> None:
            object.__setattr__(self, key, whole_number(getattr(self, key), key, least, most))

        def check_real(key: str, least: float, most: float, wanted: str) -> None:
            value = getattr(self, key)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not is_number or not least <= value <= most or value == math.inf:
                raise InputError(f"{key} must be {wanted}, not {value!r}.")

        check_whole("max_tokens", 1, MAX_TOKENS)
        check_real("temperature", 0, math.inf, "a number of at least 0")
        check_real("top_p", math.ulp(0), 1, "above 0 and at most 1")
        check_whole("seed", 0, 2**64 - 1)
        if self.top_k is not None:
            check_whole("top_k", 1)
        if not isinstance(self.prompt, str):
            raise InputError(f"prompt must be text, not {self.prompt!r}.")


@dataclass(frozen=True)
class Usage:
    """A request's tokens so far, without padding."""

    prompt_tokens: int
    """The number of tokens in the prompt."""
    completion_tokens: int
    """The number of tokens that the model has written."""


@dataclass(frozen=True)
class Chunk:
    """More text for the request `id`. `InferStats.update` takes it as it is."""

    id: int
    """That of the request."""
    text: str
    """What is new since the request's last chunk."""
    usage: Usage | None = None
    """The request's tokens so far. At least its last chunk has them."""
    finish_reason: str | None = None
    """On the last chunk: "stop" if the model ended the text, or "length" if a limit did."""
    is_reply: bool = False
    """Whether the text answers the prompt, as in a chat, rather than going on from it."""


Generate = Callable[[Sequence[Request]], Iterable[Chunk]]
"""The type of `Job.generate`: it takes one batch of requests, and yields their chunks."""


class _Job(Protocol):
    """What `stream` needs of an onward.Job."""

    state: TrainState
    generate: Generate | None


@torch.no_grad()  # On a generator, this gives the caller its own grad mode back between chunks.
def stream(job: _Job, requests: Iterable[Request], batch_size: int = 8) -> Iterator[Chunk]:
    """Yield the chunks that `job.generate` writes for the requests, `batch_size` at a time.

    The model is in eval mode meanwhile, with gradients off. A `generate` that breaks the contract
    of this module raises an `InputError`.
    """
    if job.generate is None:
        raise InputError(
            "This model writes no text: its Job has no `generate`. "
            "The recipes gpt, finetune and flow have one."
        )
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    waiting, seen = iter(requests), set()
    with evaluating(job.state.model):
        while batch := list(islice(waiting, batch_size)):
            for request in batch:
                if request.id in seen:
                    raise InputError(f"Two requests have the id {request.id}. Give each its own.")
                seen.add(request.id)
            unfinished = {request.id for request in batch}
            for chunk in job.generate(batch):
                if not isinstance(chunk, Chunk) or chunk.id not in unfinished:
                    raise InputError(
                        "Job.generate must yield an onward.generation.Chunk with the id of an "
                        f"unfinished request, but it yielded {chunk!r}."
                    )
                if chunk.finish_reason is not None:
                    unfinished.remove(chunk.id)
                yield chunk
            if unfinished:
                raise InputError(
                    f"Job.generate ended without finishing the requests {some(sorted(unfinished))}."
                    " The last chunk of each needs a finish_reason."
                )
