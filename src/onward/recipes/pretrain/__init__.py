"""Pre-training a Llama on a mixture of packed documents, at a rate that needs no planned end."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from onward import Job, TrainState
from onward.callbacks import PerformanceCallback
from onward.data import Mixture, Packed
from onward.errors import InputError, needs_extra
from onward.recipes.language import settings
from onward.recipes.language.transformer import Shape
from onward.recipes.pretrain.sources import Source, load_sources
from onward.recipes.pretrain.vocabulary import Vocabulary

with needs_extra("recipes"):
    from transformers import AutoModelForCausalLM, LlamaConfig

IGNORED = -100


def mixture(sources: dict[str, Source]) -> Mixture:
    training = {name: source for name, source in sources.items() if source.train}
    return Mixture(
        {name: source.train for name, source in training.items()},
        {name: source.weight for name, source in training.items()},
    )


def llama(shape: Shape, vocabulary: Vocabulary) -> nn.Module:
    if shape.width // shape.heads % 2:  # Rotary positions turn a head's features in pairs.
        raise InputError(
            f"model.width / model.heads must be even, not {shape.width} / {shape.heads}."
        )
    architecture: dict[str, Any] = {
        "vocab_size": vocabulary.size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "hidden_size": shape.width,
        "intermediate_size": 3 * shape.width,
        "max_position_embeddings": shape.context,
        "attention_dropout": shape.dropout,
        "tie_word_embeddings": True,
    }
    model: nn.Module = AutoModelForCausalLM.from_config(LlamaConfig(**architecture))
    Packed.check_model(model)
    return model


def loss_fn(model: nn.Module, rows: dict[str, Any]) -> dict[str, Any]:
    # With the predicted tokens as the weight, a step's loss is their mean however they are packed.
    predicted = (rows["labels"] != IGNORED).sum()
    output = model(**rows, num_items_in_batch=predicted.clamp(min=1))
    return {"loss": output.loss, "weight": predicted}


def schedule(config: Any) -> Callable[[int], float]:
    """The rate's factor rises, stays at 1, and falls in a line over the last `cooldown_steps`."""
    warmup = settings.whole(config, "schedule.warmup_steps", least=0)
    cooldown = settings.whole(config, "schedule.cooldown_steps", least=0)
    end: int = config.training.max_steps

    def factor(step: int) -> float:
        rising = (step + 1) / warmup if warmup else 1.0
        falling = max(end - step, 0) / cooldown if cooldown else 1.0
        return min(rising, 1.0, falling)

    return factor


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    shape, vocabulary = Shape.from_config(config), Vocabulary.from_config(config)
    model = place(llama(shape, vocabulary))
    optimizer = settings.adamw(config, model)
    state = TrainState(model, optimizer, scheduler=LambdaLR(optimizer, schedule(config)))
    # Last, so that a slip in the other sections shows before a long wait for the tokens.
    sources = load_sources(config, vocabulary)
    validation = {name: source.held_out for name, source in sources.items() if source.held_out}
    return Job(
        state,
        loss_fn,
        mixture(sources),
        validation=validation or None,
        callbacks=[PerformanceCallback(unit="tokens")],
    )
