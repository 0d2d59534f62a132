"""What the finetune recipe reads from a file of conversations, and what it refuses."""

import codecs
import json

import pyarrow
import pytest
from pyarrow import parquet
from text_support import BRIEF, build, write_model

from onward.errors import InputError, OnwardWarning
from onward.recipes.finetune import records

NAN = float("nan")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def build_on(model, tmp_path):
    def build_on(content, *more, name="own.jsonl"):
        path = tmp_path / name
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".parquet":
            parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(content)), path)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content, indent=2))
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in content))
        options = ["data.held_out=0", "training.best_metric=null", "sampling.max_tokens=1"]
        return build("finetune", f"model.name={model}", f"data.path={path}", *options, *more)

    return build_on


def shown(job):
    """Each example as "role: text" parts, with brackets around what has a loss."""
    decode, found = job.data.dataset.chat.tokenizer.decode, []
    for tokens, labels in job.data.dataset:
        text, inside = "", False
        pending = []
        for token, label in [*zip(tokens.tolist(), labels.tolist(), strict=True), (None, -100)]:
            if (label != -100) != inside or token is None:
                text += f"[{decode(pending)}]" if inside else decode(pending)
                pending, inside = [], label != -100
            pending.append(token)
        for role in ("system", "user", "assistant"):
            text = text.replace(f"<|start|>{role}\n", f"{role[0]}:")
        found.append(text.replace("<|end|>]\n", "] ").replace("<|end|>\n", " ").strip())
    return found


def user(content="q", **more):
    return {"role": "user", "content": content, **more}


def answer(content="r", **more):
    return {"role": "assistant", "content": content, **more}


def said(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


PAIR = {"prompt": "q", "completion": "r"}
ALPACA = {"instruction": "q", "input": "", "output": "r"}
SHORT, LONG = "u:q a:[r]", "s:be u:p a:[o] u:q a:[r]"
FORMS = [
    (ALPACA, SHORT),
    (ALPACA | {"input": "q", "text": "all of it"}, "u:q\nq a:[r]"),
    (ALPACA | {"instruction": "", "input": "q"}, SHORT),
    (ALPACA | {"system": "be", "history": [["p", "o"]]}, LONG),
    (ALPACA | {"system": NAN, "input": NAN, "history": [], "images": [], "tools": "[]"}, SHORT),
    ({"instruction": "q", "context": "c", "response": "r", "category": "qa"}, "u:q\nc a:[r]"),
    ({"input": "q", "output": "r"}, SHORT),
    ({"query": "q", "response": "r"}, SHORT),
    ({"question": "q", "answer": "r", "masked": False}, SHORT),
    ({"problem": "q", "solution": "r", "answer": "7"}, SHORT),
    ({"query": "q", "context": "c", "response": "r"}, "u:q\nc a:[r]"),
    (ALPACA | {"input": "c", "prompt": "Task: q. Input: c"}, "u:q\nc a:[r]"),
    ({"input": [user()], "output": "r", "reasoning": "off"}, SHORT),
    ({"messages": [user([{"type": "text", "value": "q"}]), answer([{"text": "r"}])]}, SHORT),
    ({"messages": [user(), answer(channel="final")]}, SHORT),
    ({"system_prompt": "be", "query": "q", "response": "r", "history": '[["p", "o"]]'}, LONG),
    (PAIR | {"history": [user("p"), answer("o")], "system": "be"}, LONG),
    (PAIR | {"input": "q"}, SHORT),
    (PAIR | {"input": "more"}, "u:q\nmore a:[r]"),
    ({"conversations": said(("human", "q"), ("gpt", "r")), "id": "x", "tools": ""}, SHORT),
    ({"conversations": said(("system", "be"), ("human", "q"), ("gpt", "r"))}, "s:be " + SHORT),
    ({"conversations": [user("p"), answer("o"), user(), answer()], "system": "be"}, LONG),
    ({"conversation": [{"human": "q", "assistant": "r"}], "system": "be"}, "s:be " + SHORT),
    ({"messages": json.dumps([user(), answer()])}, SHORT),
    ({"messages": [json.dumps(user()), json.dumps(answer())]}, SHORT),
    ({"messages": [user(), answer()], "prompt": "q", "response": "r"}, SHORT),
    ({"messages": [user()], "response": "r"}, SHORT),
    ({"messages": [user(weight=1), answer(loss=True)], "label": True, "weight": 1.0}, SHORT),
    (PAIR | {"label": "sports"}, SHORT),
    *(
        ({"messages": [user("p"), answer("o", **mark), user(), answer()]}, "u:p a:o " + SHORT)
        for mark in ({"loss": False}, {"weight": 0}, {"loss_mask": False}, {"train": 0.0})
    ),
]


@pytest.mark.parametrize("name", ["own.jsonl", "own.json"])
def test_every_form_is_read(build_on, name):
    job, _ = build_on([record for record, _ in FORMS], name=name)
    assert shown(job) == [expected for _, expected in FORMS]


def test_every_form_is_read_from_parquet(build_on):
    for record, expected in FORMS:
        assert shown(build_on([record], name="own.parquet")[0]) == [expected]


def test_a_tables_numbers_and_empty_cells_read_as_in_json(build_on):
    rows = [
        {"Query": "q", "response": 4, "weight": 1},
        {"Query": "p", "response": 5, "system": "s"},
    ]
    assert shown(build_on(rows, name="own.parquet")[0]) == ["u:q a:[4]", "s:s u:p a:[5]"]


PAIRS = [{"prompt": "a\u2028b", "completion": "1.10"}, {"prompt": "café", "completion": "yes"}]
LINES = "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS)


def as_messages(pair, content=str):
    sides = (("User", pair["prompt"]), ("ASSISTANT", pair["completion"]))
    return {"messages": [{"role": role, "content": content(text)} for role, text in sides]}


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.encode("utf-16"),
        LINES.strip().encode(),
        LINES.replace('"1.10"', "1.10")
        .replace('"prompt"', '"messages": null, "id": 7, "Prompt"')
        .encode(),
        json.dumps(PAIRS, indent=2).encode(),
        "\n".join(json.dumps(pair, indent=2) for pair in PAIRS).encode(),
        "\n".join(json.dumps(as_messages(pair)) for pair in PAIRS).encode(),
        json.dumps(
            [as_messages(p, lambda t: [{"type": "text", "text": t}]) for p in PAIRS]
        ).encode(),
    ],
    ids=["windows", "utf-16", "no-end", "table", "array", "indented", "messages", "parts"],
)
def test_files_as_people_have_them_give_the_same_examples(build_on, content):
    assert shown(build_on(content)[0]) == ["u:a\u2028b a:[1.10]", "u:café a:[yes]"]


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"kto_tag": "false"}, {"loss": False}, {"weight": 0}]
)
def test_an_example_marked_as_bad_is_left_out_and_that_is_said(build_on, capsys, mark):
    bad = {"prompt": "q", "completion": "WRONG"} | mark
    job, trainer = build_on([PAIR | {"source": "web"}, bad], *BRIEF, "training.batch_size=1")
    assert shown(job) == [SHORT]
    trainer.fit()
    printed = capsys.readouterr().out
    assert "left out 1 marked" in printed and "not read: source." in printed
    with pytest.raises(InputError, match="no answer to learn: each is marked"):
        build_on([bad])


UNSUPPORTED = "images image audios videos video objects tools chosen rejected rejected_response"
UNSUPPORTED += " rejected_messages negative_messages chat_template_kwargs documents mask"
BROKEN = [
    ('{"prompt": "a", "completion": "b', "not valid JSON"),
    ('{"title": "a", "body": "b"}', "has the keys 'title', 'body'"),
    (ALPACA | {"query": "other"}, 'two questions, "instruction" and "query"'),
    (PAIR | {"chosen": False}, 'it has "chosen"'),
    (PAIR | {"loss_mask": [0, 1]}, '"loss_mask" must be 0 or 1'),
    ({"messages": [user(), answer(channel="analysis")]}, '"channel"'),
    ({"conversation": [{"input": "a", "output": "b"}]}, "keys 'input', 'output', and no \"role"),
    ('"text"', "no object"),
    ('{"prompt": "a", "completion": " "}', "answer is empty"),
    ('{"prompt": "a", "completion": {"b": 1}}', '"completion" must be text'),
    ('{"prompt": "a", "prompt": "c", "completion": "b"}', "appears twice"),
    ('{"prompt": "\\ud83d", "completion": "b"}', "half of a character"),
    ('{"messages": "a"}', "must be a list"),
    ({"messages": [user()]}, "no answer"),
    ({"messages": [answer()]}, "first message is an answer"),
    ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "tool calls"),
    ({"conversations": said(("human", "q"), ("function_call", "{}"))}, "'function_call'.*tool"),
    ({"messages": [user(), answer(tool_calls=[{"id": "1"}])]}, '"tool_calls"'),
    ({"messages": [user(), answer(weight=NAN)]}, '"weight" must be 0 or 1, not NaN'),
    ({"messages": [user(), answer(loss_scale=2)]}, '"loss_scale" must be 0 or 1, not 2'),
    ({"messages": [user(), answer(train_detail=[{"train": False}])]}, '"train_detail"'),
    ({"messages": [user(loss=True), answer()]}, 'user message has "loss" on'),
    ({"messages": [user([{"type": "image"}]), answer()]}, "type 'image'"),
    ({"messages": [user([{"type": "image_url", "image_url": "a"}]), answer()]}, '"image_url"'),
    ({"messages": [user(), answer([{"text": "a", "loss": False}])]}, 'has "loss" off'),
    ({"messages": [user(), answer(thinking="a", reasoning="b")]}, "'reasoning', 'thinking' differ"),
    ({"messages": [user(role="system"), user(), answer()], "system": "b"}, '"system" differs'),
    (PAIR | {"weight": 0.5}, '"weight" must be 0 or 1, not 0.5'),
    (PAIR | {"label": 0}, '"label" must be true or false, not 0'),
    (PAIR | {"completion": NAN}, '"completion" must be text, not NaN'),
    (PAIR | {"history": [["a"]]}, '"history" must be a list'),
    *((PAIR | {key: ["a"]}, f'it has "{key}"') for key in UNSUPPORTED.split()),
    pytest.param("[" * 1_000_000, "nested too deeply", id="deep"),
]


@pytest.mark.parametrize(("line", "message"), BROKEN)
def test_a_broken_example_is_named_by_file_and_line(build_on, line, message):
    line = line if isinstance(line, str) else json.dumps(line)
    with pytest.raises(InputError, match=f"own.jsonl, line 4: .*{message}"):
        build_on(f"{LINES}\n{line}\n".encode())


def test_a_refused_key_can_be_ignored_and_bad_examples_left_out(build_on):
    mixed = [PAIR, PAIR | {"images": ["a.png"]}, PAIR | {"completion": ""}]
    with pytest.raises(InputError, match=r"ignore_keys=\[images\].*skip_bad=true .* 2 of 3"):
        build_on(mixed)
    with pytest.warns(OnwardWarning, match="1 of 3 examples are left out.*line 3.*empty"):
        job, _ = build_on(mixed, "data.ignore_keys=[images]", "data.skip_bad=true")
    assert shown(job) == [SHORT, SHORT]


def test_the_advice_names_all_keys_to_ignore_and_keeps_a_turns_own_weight(build_on):
    turns = [user("p"), answer("o", weight=0), user(), answer()]
    scored = [{"messages": turns, "weight": 2}, PAIR | {"chosen": "r", "rejected": "s"}]
    with pytest.raises(InputError, match=r"ignore_keys=\[chosen,id,rejected,weight\]"):
        build_on(scored, "data.ignore_keys=[id]")
    job, _ = build_on(scored, "data.ignore_keys=[chosen,id,rejected,weight]")
    assert shown(job) == ["u:p a:o " + SHORT, SHORT]


def test_a_config_from_before_keys_were_refused_still_builds(build_on):
    with pytest.warns(OnwardWarning, match="older one, so these are ignored: images, label"):
        job, _ = build_on([PAIR | {"images": ["a"]}, PAIR | {"label": 3}], "~data.ignore_keys")
    assert shown(job) == [SHORT, SHORT]


def test_a_bad_parquet_file_is_named(build_on, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r'own.parquet, row 2: it has "image"'):
        build_on([PAIR, PAIR | {"image": {"bytes": b"\xff"}}], name="own.parquet")
    torn = (tmp_path / "own.parquet").read_bytes()[:-9]
    with pytest.raises(InputError, match="Could not read .*own.parquet as Parquet"):
        build_on(torn, name="own.parquet")
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 10**5)
    with pytest.raises(InputError, match="unpacked, it has more than 100,000 bytes"):
        build_on([PAIR | {"prompt": "q" * 1000}] * 1000, name="own.parquet")


def test_the_held_out_examples_are_those_of_earlier_releases(build_on):
    talks = [{"messages": [user(f"q{n}"), answer()]} for n in range(10)]
    job, _ = build_on(talks, "data.held_out=0.3")
    asked = [talk.messages[0].content for talk in job.validation.dataset.conversations]
    assert asked == ["q5", "q7", "q8"]
