"""`onward generate`: from prompts to requests, and from chunks to the console."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from onward.errors import InputError
from onward.generation import Chunk, Request, stream
from onward.job import Job
from onward.metrics import InferStats
from onward.recipes.language.console import opening, printable
from onward.text import read_text

MAX_PROMPTS_BYTES = 2**26
MAX_SAMPLES = 10**6


def read_prompts(path: Path) -> list[str]:
    lines = read_text(path.expanduser(), max_bytes=MAX_PROMPTS_BYTES).split("\n")
    if prompts := [line for line in lines if line.strip()]:
        return prompts
    raise InputError(f"{path} holds no prompts. Write one a line.")


def make_requests(prompts: Sequence[str], each: int, seed: int, **options: Any) -> list[Request]:
    """A sample's seed comes from its prompt and its number among that prompt's samples, so
    that it stays the same when other prompts are added."""
    if (count := len(prompts) * each) > MAX_SAMPLES:
        raise InputError(f"That makes {count:,} samples; the limit is {MAX_SAMPLES:,}.")
    requests: list[Request] = []
    taken = dict.fromkeys(prompts, 0)
    for prompt in prompts:
        try:
            key = xxh3_64_intdigest(prompt.encode())
        except UnicodeEncodeError:
            raise InputError(f"The prompt {prompt!r} is not valid UTF-8.") from None
        for _ in range(each):
            own = xxh3_64_intdigest(f"{seed} {key} {taken[prompt]}".encode())
            requests.append(Request(len(requests), prompt, seed=own, **options))
            taken[prompt] += 1
    return requests


def print_samples(
    job: Job, requests: Sequence[Request], batch_size: int, *, live: bool, as_json: bool
) -> None:
    """`requests` are numbered from 0. Text goes to standard output, and figures to standard error
    unless both are JSON."""
    stats = InferStats()

    def counted() -> Iterator[Chunk]:
        for chunk in stream(job, requests, batch_size):
            stats.update(chunk)
            yield chunk

    chunks = counted() if live and as_json else _in_order(counted())
    started: set[int] = set()
    for chunk in chunks if live else _joined(chunks):
        request, is_first = requests[chunk.id], chunk.id not in started
        started.add(chunk.id)
        if as_json:
            head = {"id": chunk.id, "prompt": request.prompt} if is_first else {}
            print(json.dumps(head | asdict(chunk)), flush=True)
            continue
        rule = f"--- {chunk.id + 1} of {len(requests)} ---\n" if len(requests) > 1 else ""
        text = rule + opening(request, chunk) + chunk.text if is_first else chunk.text
        end = "" if chunk.finish_reason is None else "\n"
        print(printable(text), end=end, flush=True)

    figures = stats.compute()
    if as_json:
        print(json.dumps({"stats": figures}))
    else:
        shown = (f"{k} {v if isinstance(v, int) else round(v, 3)}" for k, v in figures.items())
        print(*shown, sep="  ", file=sys.stderr)


def _in_order(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Pass on the first unfinished sample's chunks at once, and hold the others' back."""
    held: dict[int, list[Chunk]] = {}
    turn = 0
    for chunk in chunks:
        held.setdefault(chunk.id, []).append(chunk)
        while ready := held.pop(turn, None):
            yield from ready
            turn += ready[-1].finish_reason is not None


def _joined(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """One chunk for each sample, from chunks that are in order."""
    texts, usage = [], None
    for chunk in chunks:
        texts.append(chunk.text)
        usage = chunk.usage or usage
        if chunk.finish_reason is not None:
            yield replace(chunk, text="".join(texts), usage=usage)
            texts, usage = [], None
