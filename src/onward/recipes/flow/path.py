"""The formulas of discrete flow matching (Gat et al., arXiv:2407.15595) for a mixture path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from onward.recipes.language.sampling import Draft

_NEVER = 1e-20  # Stands for a probability of 0, whose logarithm would make NaNs.
_LAST_TIME = 1 - 1e-5  # The rate is infinite at 1, to which float32 may round.


@dataclass(frozen=True)
class MixturePath:
    """At time t, each token is its clean self x₁ with probability κ = tⁿ, and else the source's.

    The "uniform" source is any of the `symbols`. The "mask" source is one further token.
    """

    symbols: int
    source: str
    power: float

    def kappa(self, t: Tensor) -> Tensor:
        return t**self.power

    def rate(self, t: Tensor) -> Tensor:
        """λ = κ′ / (1 − κ)."""
        return self.power * t ** (self.power - 1) / (1 - self.kappa(t))

    def times(self, count: int, device: torch.device) -> Tensor:
        """[count, 1]. Each is uniform, and together they are evenly spread, for less noise."""
        spread = torch.rand((), device=device) + torch.arange(count, device=device) / count
        return (spread % 1).clamp(max=_LAST_TIME)[:, None]

    def noise(self, like: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if self.source == "mask":
            return torch.full_like(like, self.symbols)
        return torch.randint(self.symbols, like.shape, generator=generator, device=like.device)

    def corrupt(self, clean: Tensor, kappa: Tensor) -> Tensor:
        kept = torch.rand(clean.shape, device=clean.device) < kappa
        return torch.where(kept, clean, self.noise(clean))

    def posterior(self, logits: Tensor, noisy: Tensor, kappa: Tensor) -> Tensor:
        """log p(x₁ | xₜ), by Bayes' rule from what the other positions suggest (`logits`) and the
        likelihood of this position's own token. So p(xₜ) → 1 as κ → 1, and the KL stays finite."""
        from_source = noisy == self.symbols if self.source == "mask" else 1 / self.symbols
        likelihood = (
            kappa[..., None] * self._one_hot(noisy) + ((1 - kappa) * from_source)[..., None]
        )
        return (logits.float() + likelihood.clamp(min=_NEVER).log()).log_softmax(-1)

    def cross_entropy(self, log_p: Tensor, clean: Tensor) -> Tensor:
        return -log_p.gather(-1, clean[..., None]).squeeze(-1)

    def kl(self, log_p: Tensor, noisy: Tensor, clean: Tensor, t: Tensor) -> Tensor:
        """−λ [p(xₜ) − δ + (1 − δ) log p(x₁)] with δ = 1{xₜ = x₁}. Its mean over t, xₜ and the
        positions is an upper bound on the negative log-likelihood per token."""
        delta = (noisy == clean).float()
        p_noisy = (log_p.exp() * self._one_hot(noisy)).sum(-1)
        return -self.rate(t) * (p_noisy - delta - (1 - delta) * self.cross_entropy(log_p, clean))

    def _one_hot(self, tokens: Tensor) -> Tensor:
        """The mask is no symbol, so its row is all zeros."""
        return F.one_hot(tokens, self.symbols + 1)[..., :-1]

    def sample(
        self,
        denoise: Callable[[Tensor, Tensor], Tensor],
        drafts: Sequence[Draft],
        tokens: Tensor,
        given: Tensor,
        steps: int,
    ) -> Tensor:
        """Fill in `tokens` where they aren't `given`. Each row draws from its own draft.

        In a step of h, a token draws y from p and jumps to it with probability 1 − exp(−hλ).
        """
        rows = zip(tokens, drafts, strict=True)
        x = torch.where(given, tokens, torch.stack([self.noise(r, d.generator) for r, d in rows]))
        for step in range(steps):
            t = torch.tensor(step / steps)
            jump = 1.0 if step == steps - 1 else -torch.expm1(-self.rate(t) / steps)
            log_p = denoise(x, torch.where(given, 1.0, self.kappa(t)))
            y = torch.stack([draft.draw(row) for draft, row in zip(drafts, log_p, strict=True)])
            dice = torch.stack([torch.rand(x.shape[1], generator=d.generator) for d in drafts])
            x = torch.where((dice < jump) & ~given, y, x)
        return x
