"""A classifier with mixup, macro F1, a plateau scheduler and early stopping.

Needs scikit-learn and torchmetrics. Run it again, at any time, and it resumes.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import TensorDataset, random_split
from torchmetrics.classification import MulticlassF1Score

from onward import StopCriterionConf, Trainer, TrainingConf, TrainState, setup
from onward.callbacks import LRSchedulerCallback, MetricCallback


def loss_fn(model, batch):
    x, y = batch
    target = F.one_hot(y, 10).float()
    if model.training:  # Random numbers in here are seeded by the step, so they resume too.
        share, partner = torch.distributions.Beta(0.2, 0.2).sample(), torch.randperm(len(x))
        x, target = torch.lerp(x, x[partner], share), torch.lerp(target, target[partner], share)
    logits = model(x)
    return {"loss": F.cross_entropy(logits, target), "outputs": (logits, y)}


conf = TrainingConf(
    max_epochs=40, batch_size=64, rec_validation_freq="epoch", summary_freq="epoch", device="cpu"
)
device = setup(conf)

pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(labels))
train_set, validation_set = random_split(digits, [0.8, 0.2])

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)).to(device)
result = Trainer(
    TrainState(model, torch.optim.AdamW(model.parameters(), lr=5e-3)),
    loss_fn,
    train_set,
    conf,
    run_dir="runs/classifier",
    validation=validation_set,
    callbacks=[
        MetricCallback(MulticlassF1Score(num_classes=10), "f1"),
        LRSchedulerCallback(
            lambda optimizer: ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=3),
            metric="validation/f1",
        ),
    ],
    stop=StopCriterionConf(metric="validation/f1", mode="max", patience=230, freq="epoch"),
).fit()
print(f"best F1 {result.best:.3f}")
