"""Packed, against the documents that it was given and the models that see them one by one."""

import copy
from collections import Counter

import numpy as np
import pytest
import support
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from onward import Callback, Trainer, TrainingConf, TrainState
from onward.data import Documents, Packed
from onward.errors import InputError


def numbered(lengths):
    """Documents in which no token occurs twice, and none is the padding's 0."""
    ends = np.cumsum(lengths) + 1
    return [[*range(end - length, end)] for length, end in zip(lengths, ends, strict=True)]


def rows_of(packed):
    keys = ("input_ids", "position_ids", "labels", "seq_idx")
    return [[row[key].tolist() for key in keys] for row in packed]


@given(st.lists(st.integers(0, 50), min_size=1, max_size=40).filter(any), st.integers(2, 24))
def test_every_token_is_in_one_row_with_its_position_and_label(lengths, length):
    documents, found = numbered(lengths), Counter()
    packed = Packed(documents, length)
    used = []
    for row in packed:
        assert row["input_ids"].shape == (length,)
        assert torch.equal(row["seq_idx"], (row["position_ids"] == 0).cumsum(0).int() - 1)
        for number in row["seq_idx"].unique():
            tokens, positions, labels = (
                row[key][row["seq_idx"] == number].tolist()
                for key in ("input_ids", "position_ids", "labels")
            )
            assert positions == [*range(len(tokens))]
            assert labels == [-100, *(token or -100 for token in tokens[1:])]
            found.update([tuple(tokens)] if any(tokens) else [])
        used.append(int(row["input_ids"].count_nonzero()))
    pieces = (d[i : i + length] for d in documents for i in range(0, len(d), length))
    assert found == Counter(map(tuple, pieces))
    assert packed.fill == sum(used) / (len(used) * length)
    assert len(used) == 1 or sum(sorted(used)[:2]) > length, "two rows would fit into one"


@pytest.mark.parametrize("length", [256, 1024, 4096])
def test_real_text_fills_the_rows(length):
    text = support.shared_data("text/input.txt").read_bytes()
    assert Packed([list(paragraph) for paragraph in text.split(b"\n\n")], length).fill > 0.97


def test_long_tailed_lengths_fill_the_rows_and_are_not_sorted():
    lengths = np.random.default_rng(0).lognormal(5.5, 1.3, 4000).astype(int)
    packed = Packed([np.ones(length, int) for length in lengths], 2048)
    counts = [int(row["seq_idx"][-1]) + 1 for row in packed]
    assert packed.fill > 0.99
    assert np.mean(counts[: len(counts) // 2]) == pytest.approx(np.mean(counts), rel=0.2)


def test_every_form_of_documents_gives_the_same_rows(tmp_path):
    import datasets

    lists = [[*document, 99] for document in numbered([3, 20, 1, 7, 4])]
    np.save(tmp_path / "a.npy", np.concatenate(lists))
    table = datasets.Dataset.from_dict({"input_ids": lists, "text": [""] * 5})
    backwards = datasets.Dataset.from_dict({"input_ids": lists[::-1]})
    bare = datasets.Dataset.from_dict({"input_ids": [document[:-1] for document in lists]})
    forms = [
        [np.array(document, "u2") for document in lists],
        [torch.tensor(document) for document in lists],
        [{"input_ids": tuple(d), "attention_mask": [1] * len(d)} for d in lists],
        Documents(tmp_path, end_token=99),
        table,
        table.with_format("torch"),
        table["input_ids"],
        backwards.select([4, 3, 2, 1, 0]),
        bare.with_transform(lambda some: {"input_ids": [[*d, 99] for d in some["input_ids"]]}),
    ]
    for form in forms:
        assert rows_of(Packed(form, 8)) == rows_of(Packed(lists, 8))


def test_given_labels_are_kept():
    documents = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, {"input_ids": [4, 5]}]
    assert rows_of(Packed(documents, 7, pad_token=9)) == [
        [
            [1, 2, 3, 4, 5, 9, 9],
            [0, 1, 2, 0, 1, 0, 1],
            [-100, -100, 3, -100, 5, -100, -100],
            [0, 0, 0, 1, 1, 2, 2],
        ]
    ]


REFUSED = {
    "nothing to pack": [[], []],
    "pass Documents": "tokens/web",
    "not a dict of 'input_ids'": {"input_ids": [[1]]},
    "must have __len__": iter([[1]]),
    "Document 1 .* Tokenize it first": [[1], "text"],
    "Document 0 has no \"input_ids\", only 'text'": [{"text": "a"}],
    "Document 0 must be a sequence": [1, 2, 3],
    "Document 1 must be a sequence": [[1], torch.ones(1, 5, dtype=torch.long)],
    "tokens of document 0 must be .* integers": [[0.5, 1]],
    'Document 0 must have one of its "labels"': [{"input_ids": [1, 2], "labels": 1}],
    "Document 0 is padded": [{"input_ids": [1, 0], "attention_mask": [1, 0]}],
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_documents_are_named(message):
    with pytest.raises(InputError, match=message):
        Packed(REFUSED[message], 8)


def test_a_document_that_changes_is_named():
    packed = Packed(documents := [[1, 2], [3]], 8)
    documents[1].append(4)
    with pytest.raises(InputError, match="Document 1 has 2 tokens, but it had 1"):
        packed[0]


def tiny_model(kind, attention="eager"):
    import transformers

    shape = {"vocab_size": 128, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    shape |= {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    shape |= {
        "llama": {"intermediate_size": 32},
        "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    }.get(kind, {})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


class FirstStep(Callback):
    def on_before_update(self, run):
        self.gradients = [parameter.grad.clone() for parameter in run.state.model.parameters()]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_packed_step_equals_the_unpacked_one(tmp_path, kind, attention):
    model, documents = tiny_model(kind, attention), numbered([9, 3, 16, 5, 2, 7, 12, 4, 1])
    reference, targets = copy.deepcopy(model), sum(len(document) - 1 for document in documents)
    total = 0
    for document in map(torch.tensor, documents):
        logits = reference(document[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, document[1:], reduction="sum")
    (total / targets).backward()

    def loss_fn(model, batch):
        return {"loss": model(**batch).loss, "weight": (batch["labels"] != -100).sum()}

    Packed.check_model(model)
    packed, seen = Packed(documents, 16), FirstStep()
    assert len(packed) == 4 and packed.fill < 1 and model.training
    conf = TrainingConf(max_steps=1, batch_size=2, grad_agg_freq=2)
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1))
    Trainer(state, loss_fn, packed, conf, run_dir=tmp_path, callbacks=[seen]).fit()
    assert support.read_log(tmp_path)[-1]["train/loss"] == pytest.approx(
        total.item() / targets, 1e-5
    )
    torch.testing.assert_close(seen.gradients, [p.grad for p in reference.parameters()])


def test_a_model_that_ignores_the_boundaries_is_refused():
    with pytest.raises(InputError, match="BloomForCausalLM lets a document see"):
        Packed.check_model(tiny_model("bloom"))


def test_a_batch_gives_a_mask_for_ones_own_model():
    batch = default_collate([*Packed([[1, 2], [3], [4, 5, 6]], 3)])
    mask = (batch["seq_idx"][:, :, None] == batch["seq_idx"][:, None, :]).tril()
    assert mask.int().tolist() == [
        [[1, 0, 0], [1, 1, 0], [0, 0, 1]],
        [[1, 0, 0], [1, 1, 0], [1, 1, 1]],
    ]
