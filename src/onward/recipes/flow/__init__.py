"""Discrete flow matching on characters: a transformer learns to clean all positions at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onward import Job, TrainState
from onward.callbacks import PerformanceCallback
from onward.generation import Chunk, Request
from onward.recipes.flow.path import MixturePath
from onward.recipes.language import settings
from onward.recipes.language.characters import Alphabet, load_corpus
from onward.recipes.language.sampling import Draft, Samples
from onward.recipes.language.transformer import Block, Shape, embedding

_REACH = 3  # of each convolution, to either side


class Windows:
    """`context` tokens from each of `starts`, and which of them are given rather than learned.

    A share `prompted` has up to half given. One that would pass the end of the text is moved
    back, and what it gains on the left is given, so that no token is scored twice.
    """

    def __init__(self, tokens: Tensor, context: int, starts: range, prompted: float = 0) -> None:
        self.tokens, self.context, self.starts, self.prompted = tokens, context, starts, prompted

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = min(self.starts[index], len(self.tokens) - self.context)
        given = self.starts[index] - start
        if torch.rand(()) < self.prompted:
            given = int(torch.randint(self.context // 2 + 1, ()))
        return self.tokens[start : start + self.context].long(), torch.arange(self.context) < given


class Layer(nn.Module):
    """Mixes each channel with its neighbours, so that attention needn't first learn to find them,
    and then attends."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        taps = 2 * _REACH + 1
        kernels = torch.empty(shape.width, taps).uniform_(-(taps**-0.5), taps**-0.5)
        self.kernels = nn.Parameter(kernels)
        self.block = Block(shape, causal=False)

    def forward(self, x: Tensor) -> Tensor:
        # As an image of one row with its channels last, x needs no copy.
        image, kernels = x[:, None].permute(0, 3, 1, 2), self.kernels[:, None, None]
        mixed = F.conv2d(image, kernels, padding=(0, _REACH), groups=len(kernels))
        mixed = mixed.permute(0, 2, 3, 1)[:, 0]
        attended: Tensor = self.block(x + mixed)
        return attended


class Denoiser(nn.Module):
    """log p(x₁ | xₜ) for each position. Each has its own κ, which is 1 where a token is given."""

    def __init__(self, alphabet: Alphabet, shape: Shape, path: MixturePath) -> None:
        super().__init__()
        self.alphabet, self.context, self.path = alphabet, shape.context, path
        self.tokens = embedding(len(alphabet) + 1, shape.width)
        self.trusted_tokens = embedding(len(alphabet) + 1, shape.width)
        self.positions = embedding(shape.context, shape.width)
        self.layers = nn.Sequential(*(Layer(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width, bias=False)
        self.head = nn.Linear(shape.width, len(alphabet))

    def forward(self, noisy: Tensor, kappa: Tensor) -> Tensor:
        # How much a token says grows with κ, so its embedding moves along a line.
        x = self.tokens(noisy) + kappa[..., None] * self.trusted_tokens(noisy)
        logits = self.head(self.norm(self.layers(x + self.positions.weight)))
        return self.path.posterior(logits, noisy, kappa)


def loss_fn(model: Any, batch: Sequence[Tensor], *, kind: str) -> dict[str, Any]:
    (clean, given), path = batch, model.path
    t = path.times(len(clean), clean.device)
    kappa = torch.where(given, 1.0, path.kappa(t))
    noisy = path.corrupt(clean, kappa)
    log_p = model(noisy, kappa)
    weight = (~given).sum()
    bound = path.kl(log_p, noisy, clean, t).masked_fill(given, 0).sum() / weight
    cross_entropy = path.cross_entropy(log_p, clean).masked_fill(given, 0).sum() / weight
    return {"loss": bound if kind == "kl" else cross_entropy, "bound": bound, "weight": weight}


def generate(model: Any, requests: Sequence[Request], *, steps: int) -> Iterator[Chunk]:
    """A window at a time. Up to half of each is given: the end of the text so far."""
    alphabet, context, device = model.alphabet, model.context, model.alphabet.code_points.device

    def denoise(noisy: Tensor, kappa: Tensor) -> Any:
        return model(noisy.to(device), kappa.to(device)).cpu()

    drafts = [Draft(r, alphabet.encode(r.prompt, "The prompt").tolist()) for r in requests]
    while drafts := [draft for draft in drafts if draft.room]:
        tails = [torch.tensor(draft.tail(context // 2), dtype=torch.long) for draft in drafts]
        tokens = torch.stack([F.pad(tail, (0, context - len(tail))) for tail in tails])
        given = torch.stack([torch.arange(context) < len(tail) for tail in tails])
        windows = model.path.sample(denoise, drafts, tokens, given, steps)
        for draft, tail, window in zip(drafts, tails, windows, strict=True):
            new = window[len(tail) :][: draft.room].tolist()
            draft.new += new
            yield draft.chunk(alphabet.decode(new))


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    shape = Shape.from_config(config)
    source = settings.choice(config, "flow.source", "mask", "uniform")
    kind = settings.choice(config, "flow.loss", "cross_entropy", "kl")
    power, steps = settings.number(config, "flow.power", 1), settings.whole(config, "flow.steps")
    prompted = settings.number(config, "data.prompted", below=1)

    context, corpus = shape.context, load_corpus(config, shape.context)
    train = Windows(corpus.tokens, context, range(corpus.cut - context + 1), prompted)
    held_out = Windows(corpus.tokens, context, range(corpus.cut, len(corpus.tokens), context))
    path = MixturePath(len(corpus.alphabet), source, power)
    model = place(Denoiser(corpus.alphabet, shape, path))
    job = Job(
        TrainState(model, settings.adamw(config, model)),
        partial(loss_fn, kind=kind),
        train,
        validation=held_out or None,
        generate=partial(generate, model, steps=steps),
    )
    timing = PerformanceCallback(unit="tokens")
    job.callbacks = [settings.cosine(config), timing, Samples(job, config)]
    return job
