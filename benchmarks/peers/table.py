"""The questions, and the table of what each contender was seen to do.

A question is first put to the script with its library's options alone. If the answer falls short,
it is put again with the script's extra code, and the cell says if that helped.
"""

import importlib
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from signal import SIGKILL, SIGTERM
from statistics import median

from benchmarks import loops
from benchmarks.measure import print_table, ratios, report
from benchmarks.peers import runs
from benchmarks.peers.job import SAVE_EVERY, STEPS

TITLES = {
    "onward": "Onward",
    "lightning": "Lightning",
    "accelerate": "Accelerate",
    "transformers": "transformers' Trainer",
}


def yes_or_no(holds):
    if holds(extra_code=False):
        return "yes"
    return "with extra code" if holds(extra_code=True) else "no"


def same_weights(run, **settings):
    def holds(**code):
        return run(signal=SIGKILL, **settings, **code).weights == run(**settings, **code).weights

    return yes_or_no(holds)


def same_log(run):
    def holds(**code):
        log = run(signal=SIGKILL, **code).log
        return log == run(**code).log and [step for step, _ in log] == [*range(1, STEPS + 1)]

    return yes_or_no(holds)


def steps_lost(run):
    lost = run(signal=SIGTERM, extra_code=False).steps_redone
    fewer = lost and run(signal=SIGTERM, extra_code=True).steps_redone
    return f"{lost}, or {fewer} with extra code" if fewer < lost else str(lost)


def says_it_diverged(run):
    """Whether a resume that diverges warns of anything that an exact one doesn't."""

    def warnings(resumed):
        return set(re.sub(r"\d+", "N", resumed.warnings).splitlines())

    loose = partial(run, has_loose_state=True, extra_code=True)
    if loose(signal=SIGKILL).weights == loose().weights:
        return "it doesn't diverge"
    new = warnings(loose(signal=SIGKILL)) - warnings(run(signal=SIGKILL, extra_code=True))
    return "yes" if new else "no"


def same_on_two_ranks(run):
    return "yes" if run(ranks=1).weights == run(ranks=2).weights else "no"


QUESTIONS = {
    "The same weights after `kill -9`, with dropout and shuffling": partial(
        same_weights, augments=False
    ),
    "… and with random augmentation": same_weights,
    "… and with that in 2 data workers": partial(same_weights, workers=2),
    "The same log after `kill -9`, with each step once": same_log,
    f"Steps lost at a SIGTERM, with a save every {SAVE_EVERY}": steps_lost,
    "A resume that has diverged says so": says_it_diverged,
    "The same weights on 1 and 2 ranks": same_on_two_ranks,
}


def check_control(name, run, run_again):
    """Unless undisturbed runs agree, a difference after a kill would prove nothing."""
    for loading, extra_code in product(({}, {"workers": 2}), (False, True)):
        settings = loading | {"extra_code": extra_code}
        first, second = run(**settings), run_again(**settings)
        if (first.weights, first.log) != (second.weights, second.log):
            raise RuntimeError(f"Two undisturbed runs of {name} differ, with {settings}.")


def column(name):
    script = importlib.import_module(f"benchmarks.peers.with_{name}")
    importlib.import_module("torch._dynamo")  # Once, and not again for each start's optimizer.
    with tempfile.TemporaryDirectory() as folder:
        run = partial(runs.run, script, folder)
        once = cache(run)  # Several questions look at the same runs.
        check_control(name, once, run)
        return [answer(once) for answer in QUESTIONS.values()]


def peers(options):
    if options.device != "cpu":
        raise SystemExit("peers runs on the CPU.")
    if missing := [name for name in (*TITLES, "torchdata", "tensorboard") if not find_spec(name)]:
        raise SystemExit(f"peers needs more packages: pip install {' '.join(missing)}")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn, max_tasks_per_child=1) as pool:
        columns = [*pool.map(column, TITLES)]
    rows = [*zip(QUESTIONS, *columns, strict=True)]

    seconds = loops.race_mlp(options)
    costs = [f"{median(ratios(seconds, name)):.2f}×" for name in TITLES]
    rows.append(["A small MLP's step, against a hand-written loop", *costs])
    print_table(["", *(f"{title} {version(name)}" for name, title in TITLES.items())], rows)
    print(f"\nWith torch {version('torch')} and torchdata {version('torchdata')}.", end=" ")
    print("Two undisturbed runs of each were equal. The last row is from `mlp`:\n")
    report(seconds)
