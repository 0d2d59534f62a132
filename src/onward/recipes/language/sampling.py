"""Drawing tokens for a batch of requests, and keeping samples as a run goes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from onward import Callback, Job, Run
from onward.errors import InputError, NonFiniteError
from onward.generation import Chunk, Request, Usage, stream
from onward.recipes.language import settings
from onward.recipes.language.console import opening, printable


class Draft:
    """A sample as it grows. `context` is the most tokens that it may have, with its prompt."""

    def __init__(self, request: Request, prompt: list[int], context: int | None = None) -> None:
        self.request, self.prompt = request, prompt
        self.new: list[int] = []
        self.generator = torch.Generator().manual_seed(request.seed)
        self.limit = request.max_tokens
        if context is not None:
            if len(prompt) >= context:
                raise InputError(
                    f"The prompt has {len(prompt):,} tokens, and the model reads only "
                    f"{context:,}. Shorten it."
                )
            self.limit = min(self.limit, context - len(prompt))

    @property
    def room(self) -> int:
        return self.limit - len(self.new)

    def tail(self, count: int) -> list[int]:
        """The last `count` tokens, or all if there are fewer."""
        return (self.prompt[-count:] + self.new[-count:])[-count:] if count else []

    def draw(self, logits: Tensor) -> Tensor:
        """A token for each row of `logits`, which are on the CPU."""
        request, best = self.request, logits.amax(-1, keepdim=True)
        if not best.isfinite().all():
            raise NonFiniteError("The model's logits are not finite, so it can't be sampled from.")
        if request.temperature == 0:
            return logits.argmax(-1)
        logits = (logits.double() - best) / request.temperature
        if request.top_k is not None and request.top_k < logits.shape[-1]:
            least = logits.topk(request.top_k).values[..., -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        chances = logits.softmax(-1)
        if request.top_p < 1:
            ranked, order = chances.sort(descending=True, stable=True)
            needless = ranked.cumsum(-1) - ranked >= request.top_p
            chances = chances.scatter(-1, order, ranked.masked_fill(needless, 0))
        return torch.multinomial(chances, 1, generator=self.generator).squeeze(-1)

    def chunk(self, text: str, *, stopped: bool = False) -> Chunk:
        reason = "stop" if stopped else None if self.room else "length"
        return Chunk(self.request.id, text, Usage(len(self.prompt), len(self.new)), reason)


def token_by_token(
    drafts: Sequence[Draft],
    next_logits: Callable[[Sequence[Draft]], Tensor],
    new_text: Callable[[Draft], str],
    stop_tokens: Collection[int] = (),
) -> Iterator[Chunk]:
    """Give each unfinished draft one more token, until none is left."""
    while drafts:
        unfinished = []
        for draft, logits in zip(drafts, next_logits(drafts).cpu(), strict=True):
            draft.new.append(int(draft.draw(logits)))
            chunk = draft.chunk(new_text(draft), stopped=draft.new[-1] in stop_tokens)
            if chunk.finish_reason is None:
                unfinished.append(draft)
            yield chunk
        drafts = unfinished


class Samples(Callback):
    """Writes a sample, as the `sampling` section says, to results/samples at `rec_inference_freq`.
    The last one is printed too. Every rank draws it, since a sharded model needs them all."""

    def __init__(self, job: Job, config: Any, prompt: str = "") -> None:
        section = config.sampling
        self._job = job
        self._request = Request(
            0,
            prompt if section.prompt is None else str(section.prompt),
            max_tokens=settings.whole(config, "sampling.max_tokens"),
            temperature=settings.number(config, "sampling.temperature"),
        )

    def on_fit_start(self, run: Run) -> None:
        # A prompt that the model can't read should fail now, and not an hour into the run.
        list(stream(self._job, [replace(self._request, max_tokens=1)]))

    def on_step_end(self, run: Run) -> None:
        if run.due(run.conf.rec_inference_freq) and not run.is_last_step:
            self._write(run)

    def on_fit_end(self, run: Run) -> None:
        text = self._write(run)
        if run.rank == 0:
            print(f"A sample:\n{printable(text)}", flush=True)

    def _write(self, run: Run) -> str:
        chunks = list(stream(self._job, [self._request]))
        text = opening(self._request, chunks[0]) + "".join(chunk.text for chunk in chunks)
        run.write_result("samples.txt", text)
        return text
