"""All of the GPU benchmark that a CPU can run, which is everything but the capture."""

import os
import re
import sys

import pytest
import support
import torch

from benchmarks.gpu import contenders, race, works

CPU = torch.device("cpu")


def trained(work, contender):
    job = contenders.Job(works.build(work, CPU), CPU, contenders.WARMUP + 2, shuffle=False)
    contenders.CONTENDERS[contender](job)
    assert job.watch.calls == job.steps and job.watch.seconds_per_step > 0
    return job.model.state_dict()


@pytest.mark.parametrize("work", ["mlp", "pinn", "gpt_1m", "resnet50"])
def test_the_contenders_reach_the_same_weights(work):
    start, expected = works.build(work, CPU).model.state_dict(), trained(work, "loop")
    assert sum(not torch.equal(start[key], expected[key]) for key in start) == len(start)
    for contender in race.CONTENDERS[1:]:
        support.assert_same_tensors(trained(work, contender), expected)


def test_the_works_have_the_sizes_of_their_names():
    def parameters(name):
        return sum(p.numel() for p in works.build(name, torch.device("meta")).model.parameters())

    assert (*works.WORKS,) == race.WORKS and (*contenders.CONTENDERS,) == race.CONTENDERS
    assert parameters("resnet50") == 25_557_032
    for millions in (1, 10, 124):
        assert parameters(f"gpt_{millions}m") == pytest.approx(millions * 1e6, rel=0.1)


def test_the_command_prints_a_line_for_each_contender():
    options = ["--device=cpu", "--rounds=2", "--only=pinn,loop,onward"]
    printed = support.run(sys.executable, "-m", "benchmarks", "gpu", *options, cwd=support.ROOT)
    assert f"torch {torch.__version__}" in printed and "UNLIKE" not in printed
    assert re.findall(r"^(\w+) .* µs .* 2 rounds", printed, re.M) == ["loop", "onward"]


TROUBLED_WORKER = """
import json, os, sys, time

with open(sys.argv[1], "a") as pids:
    print(os.getpid(), file=pids)
broken = {"error": "ImportError: broken"}
print(json.dumps(broken if "accelerate" in sys.argv else {"card": "a card", "versions": {}}))
for line in sys.stdin:
    request = json.loads(line)
    answer = {"seconds": 0.01, "moved": 1.0, "parameters": 1}
    match request["work"], request["contender"]:
        case ("mlp", "onward") | ("gpt_1m", _):
            time.sleep(600)
        case "mlp", "lightning":
            os._exit(3)
        case "mlp", "deterministic":
            answer = {"error": "OutOfMemoryError"}
        case "mlp", "graph":
            answer["moved"] = 0.0
    print(json.dumps(answer))
"""


@pytest.fixture
def troubled(tmp_path):
    yield [sys.executable, "-uc", TROUBLED_WORKER, str(tmp_path / "pids")]
    for pid in (tmp_path / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_a_contender_that_fails_is_reported_and_the_rest_go_on(troubled, capsys):
    assert not race.race(["mlp", "pinn"], race.CONTENDERS, "cpu", 1, race.Limits(turn=2), troubled)
    start, mlp, pinn = capsys.readouterr().out.split("###")
    assert "accelerate could not start: ImportError: broken" in start and "a card" in start
    assert "onward failed: it ran out of time" in mlp
    assert "deterministic failed: OutOfMemoryError" in mlp
    assert "lightning failed: its process ended with the code 3" in mlp
    assert re.findall(r"^(\w+) .* µs", mlp, re.M) == ["loop", "graph"]
    assert re.findall(r"^(\w+) .*UNLIKE", mlp, re.M) == ["graph"]
    assert len(re.findall(" µs ", pinn)) == 5


def test_the_deadline_cuts_a_turn_short(troubled, capsys):
    limits = race.Limits(total=1, turn=600)
    assert not race.race(["gpt_1m", "pinn"], ["loop"], "cpu", 1, limits, troubled)
    printed = capsys.readouterr().out
    assert "ran out of time" in printed and "µs" not in printed
