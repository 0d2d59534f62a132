"""A character model on lines of different lengths, with the loss weighted by tokens.

The weight makes 4 batches of 8 lines give the same update as one batch of 32.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from onward import Data, Trainer, TrainingConf, TrainState, setup
from onward.callbacks import CosineSchedule, PerformanceCallback

PADDING = 0


class CharacterModel(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embedding = nn.Embedding(128, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, tokens):
        return self.head(self.memory(self.embedding(tokens))[0])


def pad(lines):
    tokens = [torch.tensor(list(line.encode())) for line in lines]
    return pad_sequence(tokens, batch_first=True, padding_value=PADDING)


def loss_fn(model, tokens):
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
    loss = F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=PADDING)
    return {"loss": loss, "weight": (targets != PADDING).sum()}


conf = TrainingConf(max_steps=400, batch_size=8, grad_agg_freq=4, grad_clip_max_norm=1.0)
device = setup(conf)

lines = [" ".join(str(n) for n in range(a, a + 2 + b)) for a in range(100) for b in range(4)]
model = CharacterModel().to(device)
result = Trainer(
    TrainState(model, torch.optim.AdamW(model.parameters(), lr=1e-2)),
    loss_fn,
    Data([line for number, line in enumerate(lines) if number % 7], collate_fn=pad),
    conf,
    run_dir="runs/language_model",
    validation=Data(lines[::7], collate_fn=pad, batch_size=64),
    callbacks=[CosineSchedule(warmup_steps=10), PerformanceCallback(unit="tokens")],
).fit()
print(f"tokens/s {result.metrics['performance/train/tokens_per_s']:.0f}")
print(f"loss per token {result.metrics['validation/loss']:.3f}")
