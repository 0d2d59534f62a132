"""The `burgers` recipe against DeepXDE's Burgers example: the time to the same error.

Each clock runs from before the model is built. It leaves out imports, and stops for scoring.
"""

import importlib
import math
import os
import tempfile
import time
from statistics import median

import torch

from benchmarks.measure import in_fresh_process, print_table, quietly
from onward import Callback
from onward.physics import Box, Validator
from onward.recipes.burgers import reference
from onward.state.scoring import scoring
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

GOALS = {"1e-2": 1e-2, "1e-3": 1e-3}
SCORE_EVERY_SECONDS = 0.2
# What torch's optimizers and the two libraries would otherwise import on first use.
LATE_IMPORTS = ("torch._dynamo", "scipy.stats", "onward.physics.pictures", "meshio")


class Scoreboard:
    """A run's errors, each with the seconds of training that led to it."""

    def __init__(self):
        for name in LATE_IMPORTS:
            importlib.import_module(name)
        self.points = Box([-1, 0], [1, 0.99]).grid(256, 100).double()
        self.truth = reference(self.points)
        self.scores = [(0.0, math.inf)]
        self.resumed = time.perf_counter()

    def is_due(self):
        return time.perf_counter() - self.resumed >= SCORE_EVERY_SECONDS

    @torch.no_grad()
    def score(self, model):
        seconds = self.scores[-1][0] + time.perf_counter() - self.resumed
        # By forward, since calling DeepXDE's network would set off the hook that scores it.
        prediction = model.forward(self.points.to(next(model.parameters()))).flatten().cpu()
        error = float((prediction - self.truth).norm() / self.truth.norm())
        self.scores.append((seconds, error))
        self.resumed = time.perf_counter()
        return error


def run_deepxde(seed, iterations):
    """With the settings of DeepXDE's examples/pinn_forward/Burgers.py, and its float32."""
    import deepxde as dde

    def residual(points, u):
        u_x, u_t = (dde.grad.jacobian(u, points, j=column) for column in (0, 1))
        return u_t + u * u_x - 0.01 / math.pi * dde.grad.hessian(u, points)

    def start(points):
        return -torch.sin(math.pi * torch.from_numpy(points[:, :1])).numpy()

    dde.config.set_random_seed(seed)
    if iterations:
        dde.optimizers.LBFGS_options.update(maxiter=iterations, iter_per_step=iterations)
    board = Scoreboard()

    def score_if_due(network, _):
        if board.is_due():
            board.score(network)

    shapes = dde.geometry
    domain = shapes.GeometryXTime(shapes.Interval(-1, 1), shapes.TimeDomain(0, 0.99))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, is_on: is_on),
        dde.icbc.IC(domain, start, lambda _, is_on: is_on),
    ]
    counts = {"num_domain": 2540, "num_boundary": 80, "num_initial": 160}
    network = dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")
    # DeepXDE's callbacks get a turn only every 1,000 iterations of L-BFGS, and shorter rounds
    # would change its path. This hook also sees a line search's trials, which can only help it.
    network.register_forward_pre_hook(score_if_due)
    model = dde.Model(dde.data.TimePDE(domain, residual, conditions, **counts), network)
    with quietly():
        model.compile("adam", lr=1e-3)
        model.train(iterations=iterations or 15000)
        model.compile("L-BFGS")
        model.train()
    board.score(network)
    return board.scores


class Scorer(Callback):
    def __init__(self, board, stop_at):
        self.board, self.stop_at = board, stop_at

    def on_step_end(self, run):
        if self.board.is_due():
            with scoring(run.state):
                if self.board.score(run.state.model) <= self.stop_at:
                    run.stop()


def run_onward(seed, iterations, stop_at):
    """With its checkpoints, logs and records, but for the Validator, which is scoring too."""
    overrides = [f"training.seed={seed}", "training.device=cpu"]
    overrides += [f"training.max_steps={iterations}"] if iterations else []
    board = Scoreboard()
    with tempfile.TemporaryDirectory() as folder, quietly():
        config = compose("burgers", [*overrides, f"run_dir={folder}/run"])
        job = build_job(config)
        kept = [callback for callback in job.callbacks if not isinstance(callback, Validator)]
        job.callbacks = [*kept, Scorer(board, stop_at)]
        make_trainer(job, config).fit()
        with scoring(job.state):
            board.score(job.state.model)
    return board.scores


def summary(scores, goals):
    """The final error, the whole time, and when each goal was first reached."""
    seconds, error = scores[-1]
    return error, seconds, *(next((t for t, e in scores if e <= g), math.inf) for g in goals)


def cells(seed, name, error, *times):
    shown = [f"{seconds:.1f} s" if seconds < math.inf else "never" for seconds in times]
    return [str(seed), name, f"{error:.2e}", *shown]


def burgers(options):
    if options.device != "cpu":
        raise SystemExit("burgers is a race on the CPU.")
    # DeepXDE would take any GPU, and without a backend it looks for one and writes a config file.
    os.environ.update(DDE_BACKEND="pytorch", CUDA_VISIBLE_DEVICES="")
    titles = ["Seed", "", "Final error", "Time", *(f"To {g}" for g in [*GOALS, "DeepXDE's final"])]
    print_table(titles, race(options))


def race(options):
    rows = {"DeepXDE": [], "Onward": []}
    for seed in map(int, options.seeds.split(",")):
        scores = in_fresh_process(run_deepxde, seed, options.iterations)
        goals = [*GOALS.values(), scores[-1][1]]
        rows["DeepXDE"].append(summary(scores, goals))
        yield cells(seed, "DeepXDE", *rows["DeepXDE"][-1])

        stop_at = min(goals) if options.stop_early else 0
        scores = in_fresh_process(run_onward, seed, options.iterations, stop_at)
        rows["Onward"].append(summary(scores, goals))
        yield cells(seed, "Onward", *rows["Onward"][-1])
    for name, results in rows.items():
        yield cells("median", name, *map(median, zip(*results, strict=True)))
