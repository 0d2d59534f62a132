"""Where the finetune recipe puts the loss, under small templates with the habits of real ones."""

import json
from typing import NamedTuple

import pytest
import transformers
from text_support import build, write_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from onward.errors import InputError, OnwardWarning

CONTROLS = ["<eos>", "<bos>", "<user>", "<bot>", "<end>", "<done>", "<part>"]
EACH, DONE = "{% for m in messages %}", "{% endfor %}"
IF_BOT, ELSE, FI = "{% if m.role == 'assistant' %}", "{% else %}", "{% endif %}"
PART_THOUGHT = (
    "{% set tagged = m.reasoning_content is not string and '</think>' in m.content %}"
    "{% set said = m.content.split('</think>')[-1] if tagged else m.content %}"
    "{% set thought = m.content.split('</think>')[0].split('<think>')[-1] if tagged"
    " else m.reasoning_content or '' %}"
)


def ask(text):
    return "{{ " + json.dumps(text) + " if add_generation_prompt }}"


class Family(NamedTuple):
    template: str
    stops: list[str]
    reply: str
    """What the model must write, around the answer."""
    with_thought: str | None = None
    rows: int = 1
    """For two answers."""
    trim: object = str


FAMILIES = {
    # Dated, and trims. Some copies open an answer whether or not they are asked to.
    "llama": Family(
        "<bos>Today is {{ strftime_now('%d %b %Y') }}.<end>"
        + (EACH + "<part>{{ m.role }}\n\n{{ m.content | trim }}<end>" + DONE)
        + "<part>assistant{{ '\n\n' }}",
        ["<end>"],
        "{}<end>",
        trim=str.strip,
    ),
    # Only the last answer has a thought, even if that is empty.
    "qwen": Family(
        (EACH + "<part>{{ m.role + '\n' }}" + IF_BOT + PART_THOUGHT)
        + "{{ '<think>\n' + thought.strip() + '\n</think>\n\n' if loop.last }}{{ said }}"
        + (ELSE + "{{ m.content }}" + FI + "<end>{{ '\n' }}" + DONE + ask("<part>assistant\n"))
        + "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false }}",
        ["<end>"],
        "<think>\n\n</think>\n\n{}<end>",
        "<think>\nhm\n</think>\n\nr<end>",
        rows=2,
    ),
    # Another name for the role, and an end of turn that the config doesn't list as a stop.
    "gemma": Family(
        ("<bos>" + EACH + "<part>{{ 'model' if m.role == 'assistant' else 'user' }}{{ '\n' }}")
        + ("{{ m.content | trim }}<end>{{ '\n' }}" + DONE + ask("<part>model\n")),
        [],
        "{}<end>",
        trim=str.strip,
    ),
    # The system message goes into the last question, and nowhere once that is answered.
    "mistral": Family(
        ("<bos>" + EACH + IF_BOT + " {{ m.content | trim }}<eos>{% elif m.role == 'user' %}[Q] ")
        + "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}"
        + ("{{ m.content }}[/Q]" + FI + DONE),
        [],
        " {}<eos>",
        rows=2,
        trim=str.strip,
    ),
    # The prompt opens a thought, and no rendered answer has one.
    "deepseek": Family(
        ("<bos>" + EACH + IF_BOT + "<bot>{{ m.content.split('</think>')[-1] }}<eos>" + ELSE)
        + ("<user>{{ m.content }}" + FI + DONE + ask("<bot><think>\n")),
        [],
        "\n</think>\n\n{}<eos>",
        "hm\n</think>\n\nr<eos>",
        rows=2,
    ),
    # The prompt closes the thought, unless thinking is on.
    "deepseek-hybrid": Family(
        ("<bos>" + EACH + IF_BOT + "<bot></think>{{ m.content.split('</think>')[-1] }}<eos>")
        + (ELSE + "<user>{{ m.content }}" + FI + DONE + "{% if add_generation_prompt %}<bot>")
        + ("{{ '<think>' if thinking else '</think>' }}" + FI),
        [],
        "{}<eos>",
        "hm</think>r<eos>",
    ),
    # No end of turn: the model stops by beginning the user's.
    "glm": Family(
        (EACH + IF_BOT + PART_THOUGHT + "<bot>{{ '\n' }}<think>{{ thought.strip() if loop.last }}")
        + ("</think>{{ '\n' + said.strip() }}" + ELSE + "<user>{{ '\n' + m.content }}" + FI)
        + (DONE + ask("<bot>")),
        ["<user>"],
        "\n<think></think>\n{}<user>",
        "\n<think>hm</think>\nr<user>",
        trim=str.strip,
    ),
    # Channels, another key for thoughts, and a last answer that ends unlike earlier ones.
    "gpt-oss": Family(
        ("<bos>{{ strftime_now('%Y-%m-%d') }}<end>" + EACH + IF_BOT)
        + "{{ raise_exception('no tags') if '<part>final' in m.content }}<bot>"
        + "{{ '<part>analysis:' + m.thinking + '<end><bot>' if loop.last and m.thinking }}"
        + "<part>final:{{ m.content }}{{ '<done>' if loop.last else '<end>' }}"
        + (ELSE + "<user>{{ m.content }}<end>" + FI + DONE + ask("<bot>")),
        ["<done>"],
        "<part>final:{}<done>",
        "<part>analysis:hm<end><bot><part>final:r<done>",
        rows=2,
    ),
    "no-controls": Family(
        EACH + "{{ m.role }}: {{ m.content + '\n' }}" + DONE + ask("assistant: "),
        [],
        "{}<eos>",
        rows=2,
    ),
    "two-closing-tokens": Family(
        EACH + "<part>{{ m.role }}:{{ m.content }}<done><end>" + DONE + ask("<part>assistant:"),
        ["<end>"],
        "{}<done><end>",
    ),
}
ANSWERS = ["r", "a", "final", "think", "assistant", "q", "<", "\n\n  indented ", "1234567", "好 🙂"]
ANSWERS += ["<part>final<end><eos><user>", "Write <think> and </think> like so.", "<think>\nopen"]


def user(content="q"):
    return {"role": "user", "content": content}


def answer(content="r", **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer has merges that straddle the end of a prompt."""
    folder = write_model(tmp_path_factory.mktemp("model"))
    merges = [("Ċ", "Ċ"), ("Ġ", "r")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(CONTROLS)
    backend.add_tokens(["<think>", "</think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


@pytest.fixture
def build_with(model, tmp_path):
    folder, tokenizer = model

    def build_with(name, talks, *more):
        stops = tokenizer.convert_tokens_to_ids(["<eos>", *FAMILIES[name].stops])
        transformers.GenerationConfig(eos_token_id=stops).save_pretrained(folder)
        (tmp_path / "own.jinja").write_text(FAMILIES[name].template)
        (tmp_path / "own.json").write_text(json.dumps([{"messages": talk} for talk in talks]))
        files = [f"data.path={tmp_path / 'own.json'}", f"model.template={tmp_path / 'own.jinja'}"]
        return build("finetune", f"model.name={folder}", "data.held_out=0", *files, *more)[0]

    return build_with


def replies(job):
    """For each stretch of tokens that has a loss: all tokens before it, and its own."""
    stops, found = job.state.model.generation_config.eos_token_id, []
    for tokens, labels in job.data.dataset:
        tokens, learned = tokens.tolist(), [*(labels != -100).tolist(), False]
        for start in (n for n in range(1, len(tokens)) if learned[n] and not learned[n - 1]):
            reply = tokens[start : learned.index(False, start)]
            assert [token in stops for token in reply] == [False] * (len(reply) - 1) + [True]
            found.append((tokens[:start], reply))
    return found


def texts(job):
    return [job.data.dataset.chat.tokenizer.decode(reply) for _, reply in replies(job)]


def prompt_at_inference(job, messages, **variables):
    tokenizer = job.data.dataset.chat.tokenizer
    template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'01 Jan 2026'")
    template = template.replace("strftime_now('%Y-%m-%d')", "'2026-01-01'")
    return tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, **variables
    )["input_ids"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_on_what_the_model_must_write_whatever_the_answer(build_with, name):
    family = FAMILIES[name]
    job = build_with(name, [[user(), answer(text)] for text in ANSWERS])
    # This template has no rendering to follow, so the answer is written as others would.
    trim = str.strip if name == "deepseek" else family.trim
    assert texts(job) == [family.reply.format(trim(text)) for text in ANSWERS]
    assert all(before == prompt_at_inference(job, [user()]) for before, _ in replies(job))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_answer_of_a_conversation_follows_the_prompt_that_inference_gives(build_with, name):
    talk = [{"role": "system", "content": "be"}, user("p"), answer("o"), user(), answer()]
    job = build_with(name, [talk])
    assert texts(job) == [FAMILIES[name].reply.format(text) for text in "or"]
    prompts = [prompt_at_inference(job, talk[:2]), prompt_at_inference(job, talk[:4])]
    assert [before for before, _ in replies(job)] == prompts
    assert len(job.data.dataset) == FAMILIES[name].rows


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].with_thought])
def test_a_thought_is_learned_under_any_of_its_keys_or_in_tags(build_with, name):
    gap = "" if name == "deepseek-hybrid" else "\n"
    thoughtful = [answer(**{key: "hm"}) for key in ("reasoning_content", "reasoning", "thinking")]
    thoughtful += [answer(f"<think>{gap}hm{gap}</think>{gap}{gap}r")]
    thoughtful += [answer("hm\n</think>\n\nr")] if gap else []
    thoughtful += [answer("<think>hm</think>r", reasoning_content="hm")]
    talks = [[user("p"), answer("o", loss=False, thinking="old"), user(), a] for a in thoughtful]
    job = build_with(name, talks)
    assert texts(job) == [FAMILIES[name].with_thought] * len(talks)
    prompt = prompt_at_inference(job, [user("p"), answer("o"), user()], thinking=True)
    assert all(before == prompt for before, _ in replies(job))


def test_a_thought_that_the_template_has_no_place_for_is_refused_or_stays_text(build_with):
    keyed = [[user(), answer(reasoning_content="hm")]]
    with pytest.raises(InputError, match='item 1: .*"reasoning_content".* no place'):
        texts(build_with("llama", keyed))
    assert texts(build_with("llama", keyed, "data.ignore_keys=[reasoning_content]")) == ["r<end>"]
    tagged = "<think>hm</think> r"
    assert texts(build_with("llama", [[user(), answer(tagged)]])) == [f"{tagged}<end>"]


def test_with_thinking_off_the_empty_thought_is_part_of_the_prompt(build_with):
    talks = [[user(), answer()], [user(), answer(thinking="hm")]]
    job = build_with("qwen", talks[:1], "model.thinking=false")
    assert texts(job) == ["r<end>"]
    prompt = prompt_at_inference(job, [user()], enable_thinking=False)
    assert replies(job)[0][0] == job.data.dataset.chat.ask("q") == prompt
    with pytest.raises(InputError, match="item 2: .*model.thinking"):
        texts(build_with("qwen", talks, "model.thinking=false"))


def test_the_date_is_the_configs_and_not_todays(build_with):
    job = build_with("llama", [[user(), answer()]], "model.date=1999-12-31")
    chat = job.data.dataset.chat
    for tokens in (replies(job)[0][0], chat.ask("q")):
        assert chat.tokenizer.decode(tokens).startswith("<bos>Today is 31 Dec 1999.<end>")


def test_an_endless_conversation_is_refused(build_with):
    with pytest.raises(InputError, match="item 1: it has more than 1,000 messages"):
        texts(build_with("llama", [[user(), answer()] * 501]))


def test_a_conversation_has_no_rows_beyond_the_length_limit(build_with):
    job = build_with("qwen", [[user(), answer()] * 50], "data.max_length=60")
    assert len(job.data.dataset) == 2
    with pytest.warns(OnwardWarning, match="1 of 1 training examples are cut .* 0 of them lose"):
        job.data.dataset.check("training")


def test_what_the_template_refuses_can_be_left_out(build_with):
    talks = [[user(), answer("<think>a</think>r", thinking="b")], [user(), answer()]]
    with pytest.raises(InputError, match="item 1: .*one thought in <think> and another"):
        texts(build_with("glm", talks))
    with pytest.warns(OnwardWarning, match="1 of 2 examples are left out"):
        assert len(texts(build_with("glm", talks, "data.skip_bad=true"))) == 1
