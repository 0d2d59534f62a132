"""What is trained. Each work has its size for a GPU, and a shrunken one for trying it on a CPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gpu.models import GPT, ResNet

IGNORED = -100


@dataclass
class Work:
    model: nn.Module
    loss_fn: Callable
    tensors: list[torch.Tensor]
    """The dataset: a whole number of batches."""
    batch_size: int
    bfloat16: bool = False


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def mlp(shrunken):
    model, count = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), 32 * 1024
    return Work(model, classify, [torch.randn(count, 64), torch.randint(10, (count,))], 32)


def burgers(model, batch):
    """The equation's residual, which takes second derivatives, and the known values at its edge."""
    inside, edge, known = batch
    points = inside.detach().requires_grad_()
    u = model(points)[:, 0]
    u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
    residual = u_t + u * u_x - 0.01 / math.pi * u_xx
    return residual.square().mean() + F.mse_loss(model(edge)[:, 0], known)


def pinn(shrunken):
    width, batch_size = (8, 16) if shrunken else (64, 1024)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Tanh())]
    model = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))
    x, t = 2 * torch.rand(256 * batch_size) - 1, torch.rand(256 * batch_size)
    tensors = [torch.stack([x, t], 1), torch.stack([x, 0 * t], 1), -torch.sin(math.pi * x)]
    return Work(model, burgers, tensors, batch_size)


def next_token(model, batch):
    tokens, targets = batch
    loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
    return {"loss": loss, "weight": (targets != IGNORED).sum()}


def gpt(shrunken, *, layers, heads, width, context, vocabulary, batch_size):
    if shrunken:
        layers, width, context, vocabulary, batch_size = 1, 4 * heads, 8, 65, 4
    text = torch.randint(vocabulary, (256 * batch_size, context + 1))
    padding = torch.rand(len(text), context) < 0.1
    tensors = [text[:, :-1].contiguous(), text[:, 1:].masked_fill(padding, IGNORED)]
    model = GPT(layers, heads, width, context, vocabulary)
    return Work(model, next_token, tensors, batch_size, bfloat16=True)


def classify_pixels(model, batch):
    """The bytes are stored with their channels last, which is the layout that a GPU is fast in."""
    return classify(model, [batch[0].permute(0, 3, 1, 2) / 255, batch[1]])


def resnet50(shrunken):
    model, side, batch_size = (ResNet((1, 1), 4), 16, 4) if shrunken else (ResNet(), 224, 128)
    pixels = torch.randint(256, (32 * batch_size, side, side, 3), dtype=torch.uint8)
    model.to(memory_format=torch.channels_last)
    tensors = [pixels, torch.randint(1000, (len(pixels),))]
    return Work(model, classify_pixels, tensors, batch_size, bfloat16=True)


WORKS = {
    "mlp": mlp,
    "pinn": pinn,
    "gpt_1m": partial(gpt, layers=5, heads=4, width=128, context=64, vocabulary=65, batch_size=12),
    "gpt_10m": partial(
        gpt, layers=6, heads=6, width=384, context=256, vocabulary=65, batch_size=64
    ),
    "gpt_124m": partial(
        gpt, layers=12, heads=12, width=768, context=1024, vocabulary=50304, batch_size=8
    ),
    "resnet50": resnet50,
}


def build(name, device):
    """The same model and data each time, made on `device`."""
    torch.manual_seed(0)
    with device:
        return WORKS[name](device.type == "cpu")
