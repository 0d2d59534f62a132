"""Tokens and Documents, against the arrays that the files were written from."""

import os
import pickle
import resource
import shutil
import struct

import feeding
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onward.data import Data, Documents, Mixture, Tokens
from onward.errors import InputError, OnwardWarning

LARGE = 600_000  # More tokens than are hashed whole.


def ids(count, seed=0, vocabulary=50_000):
    return np.random.default_rng(seed).integers(vocabulary, size=count)


def raw(path, tokens, dtype="<u2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens, dtype).tofile(path)
    return path


def npy(path, tokens):
    np.save(path, tokens)
    return path


def llm_c(path, tokens, mark=(20240520, 1), dtype="<u2"):
    header = struct.pack("<3i", *mark, len(tokens)).ljust(1024, b"\0")
    path.write_bytes(header + tokens.astype(dtype).tobytes())
    return path


def megatron(path, tokens, code=4, dtype="<i4"):
    """Two sequences, each a document."""
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    index += struct.pack("<2i5q", 10, len(tokens) - 10, 0, 10 * np.dtype(dtype).itemsize, 0, 1, 2)
    path.with_suffix(".idx").write_bytes(index)
    return raw(path, tokens, dtype)


def cut(path, by=2):
    os.truncate(path, path.stat().st_size - by)
    return path


def flat(dataset):
    return torch.cat([*dataset]).tolist()


@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 12))
def test_the_windows_are_those_of_each_shard_in_turn(tmp_path_factory, spares, length, stride):
    folder, expected = tmp_path_factory.mktemp("shards"), []
    for number, spare in enumerate(spares):
        tokens = ids(length + spare, number)
        raw(folder / f"{number}.bin", tokens)
        expected += np.lib.stride_tricks.sliding_window_view(tokens, length)[::stride].tolist()
    windows = Tokens(folder, length, stride=stride)
    assert len(windows) == len(expected)
    for _ in ("unmapped", "mapped"):
        assert [window.tolist() for window in windows] == expected
    assert windows[-1].tolist() == expected[-1] and windows[np.int8(0)].dtype == torch.int64
    with pytest.raises(IndexError):
        windows[-len(expected) - 1]


FORMATS = {
    "nanoGPT": lambda p, t: raw(p / "a.bin", t),
    "llm.c": lambda p, t: llm_c(p / "a.bin", t),
    "llm.c for Llama": lambda p, t: llm_c(p / "a.bin", t, (20240801, 7), "<u4"),
    "Megatron": lambda p, t: megatron(p / "a.bin", t),
    "Megatron, narrow": lambda p, t: megatron(p / "a.bin", t, 8, "<u2"),
    "npy": lambda p, t: npy(p / "a.npy", t),
    "big-endian npy": lambda p, t: npy(p / "a.npy", t.astype(">u4")),
    "2-D npy": lambda p, t: npy(p / "a.npy", t.astype("u8").reshape(-1, 8)),
}


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_format_is_read_and_its_cut_is_seen(tmp_path, write):
    path = write(tmp_path, ids(64))
    windows = Tokens(tmp_path, 8)
    windows[0].zero_()  # A window is the caller's own.
    assert flat(windows) == ids(64).tolist()
    with pytest.raises(InputError, match=f"{path.name} is cut short"):
        Tokens(cut(path, 1 if write is FORMATS["nanoGPT"] else 8), 8)


@pytest.mark.parametrize("dtype", ["uint32", np.uint32, torch.int32])
@pytest.mark.parametrize("name", ["a.bin", "headless.npy", "a.tokens"])
def test_raw_tokens_of_a_given_dtype(tmp_path, dtype, name):
    tokens = ids(64, vocabulary=200_000)
    raw(tmp_path / name, tokens, "<u4")
    assert flat(Tokens(tmp_path / "*", 8, dtype=dtype)) == tokens.tolist()


def test_paths_keep_their_order_and_folders_and_globs_are_sorted(tmp_path, monkeypatch):
    for token, name in enumerate(["x/b.bin", "x/a.bin", "y[1]/a.bin", "x/._a.bin", "x/meta.pkl"]):
        raw(tmp_path / name, [token])
    monkeypatch.chdir(tmp_path)
    listed, matched = Tokens(["y[1]", tmp_path / "x/b.bin", "x/a*"], 1), Tokens("**/*", 1)
    monkeypatch.chdir(tmp_path / "x")
    assert (flat(listed), flat(matched)) == ([2, 0, 1], [1, 0, 2])
    assert [*listed.shards.fingerprints()] == ["y[1]/a.bin", "b.bin", "x/a.bin"]


def test_validation_tokens_are_not_taken_in_silently(tmp_path):
    files = [raw(tmp_path / name, ids(8)) for name in ("train.bin", "val.bin")]
    with pytest.warns(OnwardWarning, match="val.bin"):
        Tokens(tmp_path, 8)
    assert len(Tokens(files, 8)) == 2


def cut_index(folder):
    cut(megatron(folder / "a.bin", ids(64)).with_suffix(".idx"), 30)
    return folder


REFUSED = {
    "no file or folder .*a.bin": lambda p: p / "a.bin",
    r"No file matches .*\*.bin": lambda p: p / "*.bin",
    "has no file that ends in": lambda p: p,
    "list of paths is empty": lambda p: [],
    "no fixed order": lambda p: p.glob("*"),
    "a.bin more than once": lambda p: [raw(p / "a.bin", ids(8)), p],
    "s-1-of-2.bin is missing": lambda p: raw(p / "s-0-of-2.bin", ids(8)).parent,
    "a.bin is empty": lambda p: raw(p / "a.bin", []),
    "a.npy is empty": lambda p: npy(p / "a.npy", ids(0)),
    "b.bin has 7 tokens": lambda p: [raw(p / "a.bin", ids(8)), raw(p / "b.bin", ids(7))],
    "a.npy holds float64": lambda p: npy(p / "a.npy", np.zeros(8)),
    "a.npy holds object": lambda p: npy(p / "a.npy", np.array([[1], [2, 3]], object)),
    "a.npy is stored by columns": lambda p: npy(p / "a.npy", ids(64).reshape(8, 8).T),
    "header of .*a.npy is cut": lambda p: cut(npy(p / "a.npy", ids(8)), 100),
    "a.idx, the index of": cut_index,
    "a.txt is neither": lambda p: raw(p / "a.txt", ids(8)),
    "a.bin doesn't seem to hold uint16": lambda p: raw(p / "a.bin", ids(64, 0, 65), "<u4"),
    "b.bin doesn't seem to hold uint16": lambda p: raw(p / "b.bin", ids(LARGE, 0, 2**18), "<u4"),
    "c.bin doesn't seem to hold uint16": lambda p: raw(p / "c.bin", ids(64), "<i8"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_shard_is_named(tmp_path, message):
    with pytest.raises(InputError, match=message):
        Tokens(REFUSED[message](tmp_path), 8)


def test_a_wrong_dtype_is_named(tmp_path):
    with pytest.raises(InputError, match="a.npy holds int64, but dtype is uint16"):
        Tokens(npy(tmp_path / "a.npy", ids(8)), 8, dtype="uint16")
    with pytest.raises(InputError, match="a.bin doesn't seem to hold uint32"):
        Tokens(raw(tmp_path / "a.bin", ids(64)), 8, dtype="uint32")
    with pytest.raises(InputError, match="dtype must be an integer type"):
        Tokens(tmp_path / "a.bin", 8, dtype=torch.bfloat16)


@pytest.mark.parametrize("tokens", [[9, 0] * 99, np.arange(200) % 10, ids(200, vocabulary=2)])
def test_plain_patterns_are_not_taken_for_wider_tokens(tmp_path, tokens):
    assert flat(Tokens(raw(tmp_path / "a.bin", tokens), 2)) == list(tokens)


def test_a_huge_sparse_file_is_neither_read_nor_pickled(tmp_path):
    os.truncate(raw(tmp_path / "a.bin", []), 2**40)
    windows = Tokens(tmp_path, 1024)
    assert len(windows) == 2**29 and not windows[-1].any()
    pickled = pickle.dumps(windows)
    assert len(pickled) < 2000 and not pickle.loads(pickled)[2**28].any()


def test_more_shards_than_the_process_may_open(tmp_path):
    for number in range(1500):
        raw(tmp_path / f"{number:04}.bin", [number])
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/dev/fd"))  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        windows = Tokens(tmp_path, 1)
        assert flat(windows) == flat(windows) == [*range(1500)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    del windows
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mixtures_batches_are_its_windows_however_they_are_read(tmp_path, workers):
    for number, dtype in enumerate(["<u2", "<u2", "<u4"]):
        np.save(tmp_path / f"{'aab'[number]}{number}.npy", ids(50, number).astype(dtype))
    mixture = Mixture({name: Tokens(tmp_path / f"{name}*", 4, stride=3) for name in "ab"})
    settings = {"batch_size": 5, "grad_agg_freq": 2, "max_steps": 12}
    one_by_one = feeding.batches(Data(mixture, collate_fn=torch.stack), **settings)
    assert feeding.batches(mixture, num_workers=workers, **settings) == one_by_one


def overwrite(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff\xff")


def from_yesterday(path):
    """The file system's clock may not tick between writing a file and changing it."""
    os.utime(path, (1, 1))
    while (path.parent / "clock").touch() or (
        (path.parent / "clock").stat().st_ctime_ns == path.stat().st_ctime_ns
    ):
        pass
    return path


CHANGES = {
    "removed": lambda path: path.unlink(),
    "cut": lambda path: os.truncate(path, 0),
    "replaced": lambda path: raw(path.with_name("b"), ids(path.stat().st_size // 2, 1)).replace(
        path
    ),
    "edited": lambda path: overwrite(path, 5000),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("size", [4000, LARGE])
@pytest.mark.parametrize("was_read", [False, True])
def test_a_shard_that_changes_under_the_run_is_named(tmp_path, change, size, was_read):
    windows = Tokens(path := from_yesterday(raw(tmp_path / "a.bin", ids(size))), 8)
    if was_read:
        windows[0]
    change(path)
    for _ in range(2):
        with pytest.raises(InputError, match="a.bin"):
            windows[-1]


def test_a_new_mode_or_link_is_no_change(tmp_path):
    windows = Tokens(path := from_yesterday(raw(tmp_path / "a.bin", ids(LARGE))), 8)
    first = windows[0]
    path.chmod(0o444)
    (tmp_path / "link").hardlink_to(path)
    assert torch.equal(windows[0], first)


@pytest.mark.parametrize(("size", "position"), [(4000, 5000), (LARGE, 0), (LARGE, 2 * LARGE - 2)])
def test_fingerprints_follow_the_content_and_not_the_place(tmp_path, size, position):
    raw(tmp_path / "x/a.bin", ids(size))
    path = from_yesterday(raw(tmp_path / "x/b.bin", ids(size, 1)))
    shards = Tokens(tmp_path / "x", 8).shards
    before = shards.fingerprints()
    shutil.copytree(tmp_path / "x", tmp_path / "y", copy_function=shutil.copy)
    assert Tokens(tmp_path / "y", 8).shards.fingerprints() == before
    overwrite(path, position)
    assert [name for name, now in shards.fingerprints().items() if now != before[name]] == ["b.bin"]


def test_documents_end_at_the_end_token_and_at_the_end_of_a_shard(tmp_path):
    raw(tmp_path / "a.bin", [5, 6, 1, 1, 7])
    npy(tmp_path / "b.npy", [8, 9, 1])
    documents = Documents(tmp_path, end_token=1)
    assert [document.tolist() for document in documents] == [[5, 6, 1], [1], [7], [8, 9, 1]]
    with pytest.raises(InputError, match="Give end_token.*a.bin"):
        Documents(tmp_path)
    with pytest.raises(InputError, match="70000 occurs nowhere"):
        Documents(tmp_path, end_token=70_000)
