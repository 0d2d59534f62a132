"""The one primitive of training: optimize this loss with this optimizer, on this step's pieces."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from onward import gradients, rng
from onward.conf import TrainingConf
from onward.data.work import Piece
from onward.distributed import World, is_sharded
from onward.errors import InputError
from onward.loss import Loss
from onward.optimizers import Update, needs_closure, weights_of
from onward.precision import LossScale
from onward.replicas import Replicas, start_sum
from onward.scalars import Means, Scalar, as_scalar, is_asynchronous
from onward.schedule import Schedule

_FORWARD, _UPDATE = rng.Purpose.FORWARD, rng.Purpose.UPDATE
_HOST = torch.device("cpu")


class Verdict(Enum):
    APPLY = auto()
    EMPTY = auto()  # The step has no weight at all.
    OVERFLOW = auto()
    NONFINITE = auto()


@dataclass(slots=True)
class Outcome:
    """What came of a step's passes. Every rank has the same verdict."""

    means: Means = field(default_factory=Means)
    losses: list[tuple[Piece, Scalar]] = field(default_factory=list)
    """This rank's weighted losses."""
    total: Scalar = 0.0
    """The weighted losses, summed over all ranks."""
    weight: Scalar = 0
    images: int = 0
    videos: int = 0
    verdict: Verdict = Verdict.APPLY
    unread_finite: torch.Tensor | None = None
    """On a GPU the update doesn't wait for the verdict. This is where it can be read later."""


class _Rejected(Exception):
    """Leaves an optimizer's step from inside its closure."""


class Objective:
    def __init__(
        self,
        loss: Loss,
        schedule: Schedule,
        conf: TrainingConf,
        world: World,
        device: torch.device,
        turn: int | None,
    ) -> None:
        """`turn` is this objective's place among several, or None if it is the only one."""
        self.loss, self.schedule, self.optimizer = loss, schedule, schedule.optimizer
        self._conf, self._ranks, self._device, self._turn = conf, world.size, device, turn
        self._rank, self._host_group, self._update = world.rank, world.group, Update(self.optimizer)
        own_kind = not type(self.optimizer).__module__.startswith("torch.optim.")
        self._may_draw = own_kind or world.size > 1  # torch's draw nothing, but their hooks might
        self._closure = needs_closure(self.optimizer)
        self._replicas = Replicas() if world.size > 1 else None
        self._sharded = any(map(is_sharded, weights_of(self.optimizer)))
        self._finite = gradients.FiniteCheck()
        float16 = conf.amp and conf.amp_dtype == "float16"
        self.scale = LossScale(conf.amp_init_scale) if float16 else None
        self.may_skip = float16 or conf.on_nonfinite == "skip"
        self._asynchronous = is_asynchronous(device)

    def optimize(self, step: int, pieces: list[Piece], examples: int) -> Outcome:
        if self._turn is not None and not any(w.requires_grad for w in weights_of(self.optimizer)):
            return Outcome(verdict=Verdict.EMPTY)  # This part is frozen for now.
        if self._closure:
            outcome = self._step_with_closure(step, pieces, examples)
        else:
            outcome = self._gradient(step, pieces, examples)
            if outcome.verdict is Verdict.APPLY:
                if self._may_draw:
                    self._seed_update(step)
                self._update.apply()
        if outcome.verdict is Verdict.APPLY:
            self.schedule.step()
        return outcome

    def _seed_update(self, step: int) -> None:
        # An optimizer that draws noise must draw the same on every replica.
        rng.seed_torch(rng.derive(self._conf.seed, _UPDATE, step, self._turn or 0), self._device)

    def _gradient(self, step: int, pieces: list[Piece], examples: int) -> Outcome:
        """Leave in `.grad` the clipped gradient of the weighted mean over the whole step."""
        weights, replicas, outcome = weights_of(self.optimizer), self._replicas, Outcome()
        for weight in weights:
            weight.grad = None
        inputs = None
        if replicas is not None or self._turn is not None:
            trainable = [weight for weight in weights if weight.requires_grad]
            inputs = None if self._turn is None else trainable
            if replicas is not None:
                replicas.prepare(trainable)
        # The total weight isn't known until the end, so divide by a guess and correct it then.
        scale, guess, loss = 1.0, float(examples), None
        if self.scale is not None:
            scale, guess = self.scale.value, guess * self.scale.weight_per_example

        for piece in pieces:
            if loss is not None:
                gradients.backward(loss, inputs)
            seed = rng.derive(self._conf.seed, _FORWARD, step, piece.offset, self._turn or 0)
            rng.seed_all(seed, self._device)
            output = self.loss.measure(piece.batch, piece.size, outcome.means)
            outcome.losses.append((piece, output.total))
            outcome.total += output.total
            outcome.weight += output.weight
            outcome.images += output.images
            outcome.videos += output.videos
            if self._ranks == len(pieces) == 1 and not self._asynchronous:
                guess = output.weight or guess
            # The reduction over ranks is a mean, where a sum is wanted.
            loss = self._share(output.loss, output.weight * (self._ranks * scale) / guess)
            del output  # Its outputs would hold memory through the backward pass.

        if replicas is not None:
            sums = self._start_sums(outcome)
            replicas.backward(loss, inputs)
            outcome.total, outcome.weight, *counts = sums()
            outcome.images, outcome.videos = map(int, counts)
        elif loss is not None:
            gradients.backward(loss, inputs)
        found = [gradient for weight in weights if (gradient := weight.grad) is not None]
        self._finish(found, guess / scale, outcome)
        if self.scale is not None and outcome.verdict in (Verdict.APPLY, Verdict.OVERFLOW):
            overflow = outcome.verdict is Verdict.OVERFLOW
            self.scale.update(overflow=overflow, weight_per_example=outcome.weight / examples)
        return outcome

    def _start_sums(self, outcome: Outcome) -> Callable[[], list[Scalar]]:
        amounts, counts = [outcome.total, outcome.weight], [outcome.images, outcome.videos]
        if self._device == _HOST:
            return start_sum([*amounts, *counts], _HOST)
        # The record needs its counts at once, so they mustn't pass through a GPU.
        sums = start_sum(amounts, self._device), start_sum(counts, _HOST, self._host_group)
        return lambda: sums[0]() + sums[1]()

    def _share(self, loss: Any, factor: Scalar) -> torch.Tensor | None:
        """What to differentiate for one piece; None if it adds nothing."""
        unread = self._asynchronous and isinstance(factor, torch.Tensor)
        if not unread and factor == 0 and not self._sharded:
            return None
        if not isinstance(loss, torch.Tensor) or not loss.requires_grad:
            raise InputError(
                "The loss doesn't depend on any trainable parameter. loss_fn must return the "
                "tensor itself, without .item(), .detach() or torch.no_grad()."
            )
        if not unread and factor == 1:
            return loss
        # A loss scale doesn't fit in float16.
        share: torch.Tensor = (loss.float() if loss.element_size() < 4 else loss) * factor
        if unread or factor == 0:
            gradients.gate(share, torch.as_tensor(factor > 0))
        return share

    def _finish(self, found: list[torch.Tensor], guess: float, outcome: Outcome) -> None:
        """Normalise and clip the gradient, and pass the verdict on it."""
        unread = self._asynchronous and not (self.may_skip or self._closure)
        if self._asynchronous and not unread:
            outcome.total, outcome.weight = float(outcome.total), float(outcome.weight)
        if unread and isinstance(outcome.weight, torch.Tensor):
            gradients.multiply(found, torch.where(outcome.weight > 0, guess / outcome.weight, 0.0))
        elif not outcome.weight:
            outcome.verdict = Verdict.EMPTY
            return
        elif outcome.weight != guess:
            gradients.multiply(found, guess / outcome.weight)

        limit = self._conf.grad_clip_max_norm
        if limit is None and not self._asynchronous and not self._sharded:
            finite = self._finite.holds(found)
        else:
            norm = gradients.norm(found, self._device)
            if unread:
                outcome.unread_finite = norm.isfinite() & torch.isfinite(outcome.total + 0 * norm)
            finite = unread or bool(norm.isfinite())
            if limit is not None and finite:
                factor = (limit / (norm + 1e-6)).clamp(max=1.0)
                gradients.multiply(found, factor if self._asynchronous else factor.item())
                if self._conf.monitor_grad_clip and self._rank == 0:  # once, not once a rank
                    outcome.means.add(self.loss.prefix + "grad_norm", as_scalar(norm, "norm"), 1)
        if not unread and not (finite and math.isfinite(outcome.total)):
            # A NaN loss isn't of the kind that a smaller scale could mend.
            overflow = self.scale is not None and not math.isnan(outcome.total)
            outcome.verdict = Verdict.OVERFLOW if overflow else Verdict.NONFINITE

    def _step_with_closure(self, step: int, pieces: list[Piece], examples: int) -> Outcome:
        """The figures are those of the first evaluation, as for any other optimizer."""
        outcomes: list[Outcome] = []
        weights, saved = weights_of(self.optimizer), None
        if self.may_skip:  # A later evaluation may fail after the weights have moved.
            saved = (
                [w.detach().clone() for w in weights],
                copy.deepcopy(self.optimizer.state_dict()),
            )

        def closure() -> torch.Tensor:
            with torch.enable_grad():
                outcome = self._gradient(step, pieces, examples)
            if not outcomes or outcome.verdict is not Verdict.APPLY:
                outcomes[:] = [outcome]
            if outcome.verdict is not Verdict.APPLY:
                raise _Rejected
            self._seed_update(step)
            return torch.tensor(outcome.total / outcome.weight, dtype=torch.float64)

        try:
            self._seed_update(step)
            self.optimizer.step(closure)
        except _Rejected:
            if saved is not None:
                for weight, before in zip(weights, saved[0], strict=True):
                    weight.detach().copy_(before)
                self.optimizer.load_state_dict(saved[1])
        return outcomes[0]
