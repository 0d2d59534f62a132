import json
import sys
from dataclasses import replace

import pytest
import torch
from text_support import BRIEF, SMALL, build, write_model, write_text

from onward import Job, TrainState
from onward.cli import main
from onward.errors import InputError
from onward.generation import Chunk, Request, Usage, stream
from onward.recipes.finetune import example
from onward.recipes.language.sampling import Draft

RECIPES = pytest.mark.parametrize("recipe", ["gpt", "flow", "finetune"])
PROMPTS = [
    "-p",
    "the cat",
    "-p",
    "",
    "-p",
    "my café sang.\nthe cat sat.\n",
    "-n",
    2,
    "--max-tokens",
    21,
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    text = [*SMALL, f"data.path={write_text(folder / 'text.txt')}"]
    example.write(folder / "orders.jsonl", 40)
    chat = [f"data.path={folder / 'orders.jsonl'}", f"model.name={write_model(folder / 'model')}"]
    recipes = {
        "gpt": text,
        "flow": [*text, "flow.steps=4", "flow.source=uniform"],
        "finetune": [
            *chat,
            "optimizer.lr=1e-2",
            "training.max_steps=30",
            "training.rec_results_freq=30",
        ],
    }
    for recipe, overrides in recipes.items():
        build(recipe, *BRIEF, *overrides, f"run_dir={folder / recipe}")[1].fit()
    return folder


@pytest.fixture
def generate(monkeypatch, capsys):
    """The command, in this process."""

    def call(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["onward", "generate", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            main()
        printed = capsys.readouterr()
        assert leaving.value.code == code, printed.err
        return printed

    return call


def parse(printed):
    *lines, last = map(json.loads, printed.out.splitlines())
    return lines, last["stats"]


@RECIPES
def test_samples_and_counts_are_the_same_streamed_and_in_any_batches(runs, generate, recipe):
    whole, stats = parse(generate(runs / recipe, *PROMPTS, "--json", "--batch-size", 1))
    assert [line["id"] for line in whole] == list(range(6))
    assert whole[0]["text"] != whole[1]["text"]
    counts = {
        "num_prompt_tokens": sum(line["usage"]["prompt_tokens"] for line in whole),
        "num_generated_tokens": sum(line["usage"]["completion_tokens"] for line in whole),
        "num_samples": 6,
    }
    if recipe == "finetune":
        assert len({line["usage"]["completion_tokens"] for line in whole}) > 1
    else:
        assert [*counts.values()] == [2 * (7 + 0 + 27), 6 * 21, 6]
        assert [len(line["text"]) for line in whole] == [21] * 6
    assert stats.items() >= counts.items()
    assert stats["tokens/s"] == pytest.approx(counts["num_generated_tokens"] / stats["runtime"])

    assert parse(generate(runs / recipe, *PROMPTS, "--json"))[0] == whole
    chunks, stats = parse(
        generate(runs / recipe, *PROMPTS, "--json", "--stream", "--batch-size", 4)
    )
    assert stats.items() >= counts.items()
    assert [chunk["id"] for chunk in chunks[:5]] == [0, 1, 2, 3, 0]
    for line in whole:
        own = [chunk for chunk in chunks if chunk["id"] == line["id"]]
        assert own[0] | own[-1] | {"text": "".join(chunk["text"] for chunk in own)} == line

    gap = "\n" if recipe == "finetune" else ""
    expected = "".join(
        f"--- {x['id'] + 1} of 6 ---\n{x['prompt']}{gap}{x['text']}\n" for x in whole
    )
    assert generate(runs / recipe, *PROMPTS, "--stream", "--batch-size", 4).out == expected


def test_the_seed_and_the_prompt_decide_a_sample(runs, generate, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("a dog\r\n\r\nmy café\r\n".encode("utf-8-sig"))
    lines, _ = parse(generate(runs / "gpt", "--prompts", tmp_path / "prompts.txt", "--json"))
    assert [line["prompt"] for line in lines] == ["a dog", "my café"]
    alone = generate(runs / "gpt", "-p", "my café")
    assert alone.out == f"my café{lines[1]['text']}\n"
    assert "num_prompt_tokens 7  num_generated_tokens 200  num_samples 1  runtime" in alone.err
    assert generate(runs / "gpt", "-p", "my café", "--seed", 1).out != alone.out


def test_the_command_uses_the_saved_weights_and_changes_nothing(runs, generate):
    run = runs / "gpt"
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    printed = generate(run, "--json", "--temperature", 0, "--max-tokens", 20).out
    job, _ = build("gpt", *SMALL, f"data.path={runs / 'text.txt'}")
    job.state.restore_checkpoint(run)
    chunks = stream(job, [Request(0, max_tokens=20, temperature=0)])
    assert json.loads(printed.splitlines()[0])["text"] == "".join(chunk.text for chunk in chunks)
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "Zoo"], "alphabet lacks: 'Z'"),
        (["-p", "\udcff"], "not valid UTF-8"),
        (["--top-p", 0], "top_p must be above 0"),
        (["--temperature", "inf"], "temperature must be"),
        (["--max-tokens", 10**9], "max_tokens must be"),
        (["-n", 10**9], "the limit is 1,000,000"),
        (["--prompts", "absent.txt"], "Could not read absent.txt"),
    ],
)
def test_bad_arguments_get_a_plain_error(runs, generate, arguments, message):
    assert message in generate(runs / "gpt", *arguments, code=1).err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [4 / 38, 25 / 38, 9 / 38]),
        ({"temperature": 0}, [0, 1, 0]),
        ({"temperature": 1e-320}, [0, 1, 0]),
        ({"top_k": 2}, [0, 5 / 8, 3 / 8]),
        ({"top_k": 9}, [0.2, 0.5, 0.3]),
        ({"top_p": 0.6}, [0, 5 / 8, 3 / 8]),
        ({"top_p": 0.01}, [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_as_the_request_says(options, expected):
    logits = torch.tensor([0.2, 0.5, 0.3]).log().expand(20_000, 3)
    drawn = Draft(Request(0, **options), []).draw(logits)
    assert (torch.bincount(drawn, minlength=3) / 20_000).tolist() == pytest.approx(
        expected, abs=0.01
    )


def own_job(generate):
    model = torch.nn.Linear(1, 1)
    return Job(
        TrainState(model, torch.optim.SGD(model.parameters())), print, [0], generate=generate
    )


def test_a_generator_runs_in_eval_mode_and_its_reader_keeps_gradients():
    def generate(requests):
        for request in requests:
            modes = job.state.model.training, torch.is_grad_enabled(), len(requests)
            yield Chunk(request.id, str(modes), Usage(0, 1), "stop")

    job = own_job(generate)
    seen = [(c.text, torch.is_grad_enabled()) for c in stream(job, map(Request, range(3)), 2)]
    assert seen == [("(False, False, 2)", True)] * 2 + [("(False, False, 1)", True)]
    assert job.state.model.training


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        (["text"], "must yield"),
        ([Chunk(7, "a", finish_reason="stop")], "must yield"),
        ([Chunk(0, "a", finish_reason="stop")] * 2, "must yield"),
        ([Chunk(0, "a")], "needs a finish_reason"),
    ],
)
def test_a_generator_that_breaks_the_contract_is_told(chunks, message):
    job = own_job(lambda requests: chunks)
    with pytest.raises(InputError, match=message):
        list(stream(job, [Request(0)]))
    with pytest.raises(InputError, match="writes no text"):
        list(stream(replace(job, generate=None), [Request(0)]))
