"""A process that takes turns: `python -m benchmarks.gpu.worker DEVICE [LIBRARY ...]`.

It answers each line of JSON with another, and says first that it is ready. After an error it
leaves, since CUDA may be in no state to go on.
"""

import gc
import importlib
import json
import os
import platform
import sys
import traceback

import torch

from benchmarks.gpu.contenders import CONTENDERS, WARMUP, Job
from benchmarks.gpu.works import build


def start(device, libraries):
    """Do what is slow only once, so that no turn pays for it. Returns what the race runs on."""
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    versions |= {name: importlib.import_module(name).__version__ for name in libraries}
    card = "the CPU, with shrunken works and no capture"
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return {"error": "torch sees no GPU. To try the benchmark anyway, add --device cpu."}
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True  # Onward's `deterministic` turns it off again.
        card = torch.cuda.get_device_name(device)
        versions |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    else:
        torch.set_num_threads(1)
    layer = torch.nn.Conv2d(8, 8, 3, device=device)
    images = layer(torch.ones(8, 8, 8, 8, device=device))
    (images @ images).sum().backward()
    torch.optim.AdamW(layer.parameters()).step()
    return {"card": card, "versions": versions}


def take_turn(device, work, contender, steps, shuffle):
    """`steps` counts the timed ones."""
    job = Job(build(work, device), device, WARMUP + steps, shuffle=shuffle)
    before = weights_of(job.model)
    CONTENDERS[contender](job)
    after = weights_of(job.model).to(device)  # Lightning leaves the model on the CPU.
    moved = (after - before).norm().item()
    return {"seconds": job.watch.seconds_per_step, "moved": moved, "parameters": len(before)}


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def main(name, *libraries):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The contenders print their progress.

    def answer(message):
        print(json.dumps(message), file=answers, flush=True)

    try:
        device = torch.device("cuda:0" if name == "cuda" else name)
        answer(start(device, libraries))
        for line in sys.stdin:
            result = take_turn(device, **json.loads(line))
            gc.collect()
            torch.cuda.empty_cache()  # The next turn is another process's.
            answer(result)
    except Exception as error:
        traceback.print_exc()
        answer({"error": f"{type(error).__name__}: {error}".splitlines()[0]})


if __name__ == "__main__":
    main(*sys.argv[1:])
