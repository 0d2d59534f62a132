"""Making token files, against the tokenizer called on each document."""

import gzip
import json
import sys

import forked
import numpy as np
import pytest
from text_support import write_model

from onward.data import Documents, Tokens, write_tokens
from onward.errors import InputError, MissingExtraError

TEXTS = ["Send two apples\nto Oslo.", "We need five pears, café\u2028please.", "On Monday."]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokenizer(saved):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(saved)


def encoded(tokenizer, texts):
    return [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]


def write(path, content):
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def documents_in(folder, **options):
    return [document.tolist() for document in Documents(folder, **options)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz"])
@pytest.mark.parametrize(
    "content",
    [LINES, LINES.strip(), "\ufeff" + LINES.replace("\n", '\r\n \r\n{"text": ""}\r\n\ufeff')],
    ids=["clean", "unended", "untidy"],
)
def test_json_lines(tmp_path, tokenizer, name, content):
    written = write_tokens(write(tmp_path / name, content), tmp_path / "out", tokenizer)
    expected = encoded(tokenizer, TEXTS)
    assert documents_in(tmp_path / "out") == expected
    assert (written.documents, written.tokens) == (3, sum(map(len, expected)))
    stored = np.load(tmp_path / "out/00000-of-00001.npy")
    assert stored.dtype == np.uint16 and stored.tolist() == np.concatenate(expected).tolist()


@pytest.mark.parametrize(
    ("split", "texts"),
    [("file", ["a b\nc\n\n \nd\n"]), ("paragraph", ["a b\nc", "d"]), ("line", ["a b", "c", "d"])],
)
def test_text_from_windows(tmp_path, tokenizer, split, texts):
    path = write(tmp_path / "a.txt", "\ufeffa b\r\nc\r\n\r\n \r\nd\r\n")
    write_tokens(path, tmp_path / "out", tokenizer, split=split)
    assert documents_in(tmp_path / "out") == encoded(tokenizer, texts)


@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
def test_a_long_document_is_tokenized_in_pieces_to_the_same_tokens(tmp_path, tokenizer, split):
    text = "We need  five pears, please. " * 5000
    write_tokens(write(tmp_path / "a.txt", text), tmp_path / "out", tokenizer, split=split)
    assert documents_in(tmp_path / "out") == encoded(tokenizer, [text])


def test_shards_hold_whole_documents_and_the_last_is_no_stub(tmp_path, tokenizer):
    path, expected = write(tmp_path / "a.jsonl", LINES * 20), encoded(tokenizer, TEXTS * 20)
    for size in (1, 50, 100, 170):
        write_tokens(path, out := tmp_path / "out", tokenizer, shard_tokens=size, overwrite=True)
        assert documents_in(out) == expected
        assert len(Tokens(out, size).shards.fingerprints()) > 1
    next(out.glob("00001-*.npy")).unlink()
    with pytest.raises(InputError, match="00001-of-.*npy is missing"):
        Tokens(out, 8)


def test_recorded_ends_are_used_only_for_their_own_shard_and_token(tmp_path, tokenizer):
    write_tokens(write(tmp_path / "a.jsonl", LINES), out := tmp_path / "out", tokenizer)
    assert len(Documents(out, end_token=tokenizer.convert_tokens_to_ids("."))) == 4
    np.save(out / "00000-of-00001.npy", [5, 0, 6, 0])
    assert documents_in(out, end_token=0) == [[5, 0], [6, 0]]
    write(out / "00000-of-00001.ends.npz", b"PK\3\4")
    with pytest.raises(InputError, match="Could not read .*ends.npz"):
        Documents(out)


def test_a_large_vocabulary_with_a_begin_token_and_no_end_token(tmp_path):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    backend = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "a": 2, "b": 2**16}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    path = write(tmp_path / "a.txt", "a b\nb\n")
    with pytest.raises(InputError, match="no eos_token"):
        write_tokens(path, tmp_path / "out", tokenizer)
    write_tokens(path, tmp_path / "out", tokenizer, split="line", end_token=0)
    assert documents_in(tmp_path / "out") == [[1, 2, 2**16, 0], [1, 2**16, 0]]


REFUSED = {
    "line 5: this is not JSON": b'{"text": "a',
    "line 5: there is no field 'text'. Did you mean 'Text'": b'{"Text": "a"}',
    "line 5: 'text' must be text, not null": b'{"text": null}',
    "line 5: each line must be one object": b'[{"text": "a"}]',
    "line 5: this is not UTF-8": b'{"text": "caf\xe9"}',
    "line 5: 'text' has half of a surrogate": b'{"text": "\\ud83d"}',
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_line_is_named_and_the_old_files_stay(tmp_path, tokenizer, message):
    write_tokens(write(tmp_path / "a.jsonl", LINES), out := tmp_path / "out", tokenizer)
    bad = write(tmp_path / "b.jsonl", LINES.encode() + b"\n" + REFUSED[message])
    with pytest.raises(InputError, match=f"b.jsonl, {message}"):
        write_tokens(bad, out, tokenizer, overwrite=True)
    assert documents_in(out) == encoded(tokenizer, TEXTS)
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [out]


def test_nothing_shows_until_all_is_written_and_only_one_writes(tmp_path, tokenizer):
    path, out, seen = write(tmp_path / "a.jsonl", LINES * 3), tmp_path / "out", []

    def look(tokens):
        seen.append(tokens)
        with pytest.raises(InputError, match="No file matches"):
            Tokens(tmp_path / "**/*.npy", 1)
        with pytest.raises(InputError, match="Another process"):
            write_tokens(path, out, tokenizer)

    assert [write_tokens(path, out, tokenizer, shard_tokens=9, on_progress=look).tokens] == seen


def test_what_else_is_refused(tmp_path, tokenizer, monkeypatch):
    path, out = write(tmp_path / "a.jsonl.gz", LINES), tmp_path / "out"
    with pytest.raises(InputError, match="holds a.jsonl.gz. Token files need a folder"):
        write_tokens(path, tmp_path, tokenizer, overwrite=True)
    with pytest.raises(InputError, match="no text in .*b.txt"):
        write_tokens(write(tmp_path / "b.txt", " \n"), out, tokenizer)
    with pytest.raises(InputError, match="Could not load the tokenizer"):
        write_tokens(path, out, tmp_path)
    write_tokens(path, out, tokenizer)
    with pytest.raises(InputError, match="has token files already"):
        write_tokens(path, out, tokenizer)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="Could not read .*a.jsonl.gz"):
        write_tokens(path, tmp_path / "other", tokenizer)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingExtraError, match=r"onward\[recipes\]"):
        write_tokens(path, tmp_path / "other", tmp_path)


def test_the_command(tmp_path, saved, tokenizer):
    path = write(tmp_path / "a.jsonl", LINES.replace('"text"', '"body"'))
    options = ["--tokenizer", saved, "--field", "body", "-o", tmp_path / "out"]
    assert "documents: 3" in forked.onward("tokenize", path, *options)
    assert documents_in(tmp_path / "out") == encoded(tokenizer, TEXTS)
