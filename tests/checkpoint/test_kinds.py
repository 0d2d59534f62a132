"""Each kind of value comes back as it was saved, or is refused at the save by name."""

import math
import random
from pathlib import PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from round_trips import exactly, round_trip, state_of
from torch import nn
from torch.ao.nn import quantized

from onward.errors import InputError
from onward.torchutil.tree import digest
from onward.weights import describe, export, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|experimental|deprecated|prototype)")

GRID = torch.arange(16.0).view(4, 4).triu()
BYTES = GRID.to(torch.uint8)
NARROW = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
TENSORS = {
    **{name: lambda x, name=name: x.byte().view(getattr(torch, name)) for name in NARROW},
    "one float4": lambda x: x.byte().view(torch.float4_e2m1fn_x2)[1, 1],
    "complex32": lambda x: (x * 1j).to(torch.complex32),
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
    "qint8": lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.qint8),
}


def holding(tensor, name="held"):
    model = nn.Linear(1, 1)
    model.register_buffer(name, tensor)
    return model


def copies(model, build, folder):
    """`model` as it comes back from a checkpoint, and from an export."""
    state_of(model).save_checkpoint(folder / "saved")
    state_of(restored := build()).restore_checkpoint(folder / "saved")
    export(folder / "saved", folder / "exported")
    load_weights(loaded := build(), folder / "exported")
    return restored, loaded


@pytest.mark.parametrize("kind", TENSORS)
def test_a_models_tensor_is_restored_exported_and_described(tmp_path, kind):
    make = TENSORS[kind]
    saved = make(GRID)
    assert digest(saved) != digest(make(2 * GRID))
    for model in copies(holding(saved), lambda: holding(make(2 * GRID)), tmp_path):
        assert (model.held.dtype, model.held.layout) == (saved.dtype, saved.layout)
        assert digest(model.held) == digest(saved)
    entry = (str(saved.dtype).removeprefix("torch."), [*saved.shape])
    assert describe(tmp_path / "saved").tensors["held"] == entry
    if kind not in ("complex32", "one float4"):  # A header has no words for these.
        assert describe(tmp_path / "exported").tensors["held"] == entry


@pytest.mark.parametrize("name", ["__metadata__", "\ud800"], ids=["metadata", "surrogate"])
def test_a_key_that_no_header_can_hold(tmp_path, name):
    for model in copies(holding(GRID, name), lambda: holding(0 * GRID, name), tmp_path):
        assert torch.equal(getattr(model, name), GRID)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_quantized_modules_compute_the_same(tmp_path, dtype):
    def build():
        layers = nn.ModuleList([nn.Linear(4, 4), nn.LSTM(4, 4), nn.LayerNorm(4)])
        layers = torch.ao.quantization.quantize_dynamic(layers, dtype=dtype)
        table = nn.Embedding(4, 4)
        table.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
        return layers.append(quantized.Embedding.from_float(table))

    def output(model):
        return model[1](model[0](model[3](torch.arange(4)))[None])[0]

    model = build()
    for copy in copies(model, build, tmp_path):
        assert torch.equal(output(copy), output(model))


@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4])
def test_a_quantized_tensor_keeps_its_integers(tmp_path, dtype):
    saved = torch.quantize_per_tensor(GRID[:3, :3], 1.5, 1, dtype)
    loaded = round_trip(saved, tmp_path)
    assert loaded.dtype == dtype and torch.equal(loaded.dequantize(), saved.dequantize())


def test_a_huge_sparse_tensor_is_never_made_dense(tmp_path):
    huge = torch.sparse_coo_tensor([[5], [7]], [1.0], (2**30, 2**30), check_invariants=True)
    assert digest(round_trip(huge, tmp_path)) == digest(huge)


def test_views_and_parameters_stay_what_they_were(tmp_path):
    conjugate = (GRID * 1j).conj()
    loaded = round_trip([conjugate, conjugate.imag, nn.Parameter(GRID)], tmp_path)
    assert loaded[0].is_conj() and torch.equal(loaded[0], conjugate)
    assert torch.equal(loaded[1], -GRID)
    assert type(loaded[2]) is nn.Parameter and loaded[2].requires_grad


def test_a_nested_state_dict_keeps_its_version_numbers(tmp_path):
    saved = nn.BatchNorm1d(1).state_dict()
    assert vars(round_trip(saved, tmp_path)) == vars(saved) != {}


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (torch.Generator(), lambda it: torch.randn(3, generator=it).tolist()),
        (random.Random(1), lambda it: it.gauss()),
        (np.random.RandomState(1), lambda it: it.normal()),
        *(
            (np.random.Generator(bits(1)), lambda it: (it.random(), it.spawn(1)[0].random()))
            for bits in (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
        ),
    ],
)
def test_a_generator_goes_on_with_the_same_numbers(tmp_path, generator, draw):
    draw(generator)
    loaded = round_trip(generator, tmp_path)
    assert type(loaded) is type(generator) and draw(loaded) == draw(generator)


ODD = [
    *(math.nan, "\ud800", "\ud83d" + "\ude00", b"\0", "a/b", "a", "b", "", 1, "1", "1'1", (1, "$")),
    *("x" * 300, "x" * 301, range(1, 9, 2), PureWindowsPath("c:/a"), torch.per_channel_affine),
    *(np.longlong(1), np.float16(2), np.str_("a\0"), np.bytes_(b""), np.datetime64("2020-01")),
    *(np.dtype(">i2"), torch.ones(()), torch.ones(0, 2), BYTES),
]
LEAVES = [*ODD, slice(None, 2), bytearray(b"a"), SimpleNamespace(a=1), np.ones((0, 2), ">f4")]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.recursive(
        st.sampled_from(LEAVES),
        lambda inner: st.lists(st.tuples(st.sampled_from(ODD), inner), max_size=6).map(dict),
    )
)
def test_odd_keys_and_values_survive(tmp_path_factory, value):
    assert exactly(round_trip(value, tmp_path_factory.mktemp("odd"))) == exactly(value)


def test_every_odd_value_at_once(tmp_path):
    value = [LEAVES, [{key: GRID} for key in ODD]]
    assert exactly(round_trip(value, tmp_path)) == exactly(value)
    assert round_trip({10**5000: -(10**5000)}, tmp_path) == {10**5000: -(10**5000)}


@pytest.mark.parametrize("leaf", [1, GRID.to_sparse(), np.ones(1)])
def test_every_depth_is_loaded_or_refused(tmp_path, leaf):
    value, refused = leaf, 0
    for depth in range(1, 67):
        value = {0: value}
        if depth > 60:
            try:
                assert exactly(round_trip(value, tmp_path)) == exactly(value)
            except InputError as error:
                refused += "nested more than 64" in str(error)
    assert 2 <= refused < 6


class OwnBits(np.random.PCG64):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.Generator(OwnBits()),
        lambda: np.random.RandomState(OwnBits()),
        random.SystemRandom,
        lambda: np.zeros(1, "i,i"),
        lambda: BYTES.view(torch.bits8),
        lambda: torch.nested.nested_tensor([GRID, GRID]),
        lambda: nn.LazyLinear(1).weight,
        lambda: torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2.0], check_invariants=False),
    ],
)
def test_what_could_not_be_loaded_is_refused_by_name(tmp_path, make):
    with pytest.raises(InputError, match="extras/box/odd.* can't be saved"):
        round_trip({"odd": make()}, tmp_path)
