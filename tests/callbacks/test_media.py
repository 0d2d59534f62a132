"""What `log_image`, `log_text` and `log_histogram` accept, and which step's files they become."""

import json
import math
import signal
import warnings
from itertools import pairwise

import numpy as np
import pytest
import ranks
import support
import torch
import toy
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

from onward import Callback
from onward.callbacks.histograms import add_up, count_values
from onward.errors import InputError, OnwardWarning

FIRST = "step-000000001"
RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
GREY, CHW = RGB[..., 0], torch.from_numpy(RGB).permute(2, 0, 1)


def in_one_step(run_dir, action):
    options = {"run_dir": run_dir, "callbacks": [toy.At(1, action)]}
    toy.dial(torch.ones(4), options=options, max_steps=1).fit()
    return run_dir / "results"


def files(run_dir):
    folder = run_dir / "results"
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_images_in_all_their_forms(tmp_path):
    rgba, square = np.dstack([RGB, GREY]), RGB[:3, :3]
    row = np.hstack([RGB, np.full((5, 2, 3), 255), RGB[::-1]])
    cases = {
        "hwc": (RGB, RGB),
        "chw": (CHW, RGB),
        "numpy/chw": (CHW.numpy(), RGB),
        "torch/hwc": (torch.from_numpy(RGB), RGB),
        "hw": (GREY, GREY),
        "1hw": (CHW[:1], GREY),
        "rgba": (rgba, rgba),
        "either way/numpy": (square, square),
        "either way/torch": (CHW[:, :3, :3], square),
        "floats": ((CHW / 255).requires_grad_(), RGB),
        "int64": (CHW.long(), RGB),
        "bfloat16": (torch.tensor([[0, 0.25, 1]], dtype=torch.bfloat16), [[0, 64, 255]]),
        "mask": (GREY > 99, 255 * (GREY > 99)),
        "stretched": (np.array([[-1, -0.5, 1]]), [[0, 64, 255]]),
        "widest": (np.array([[-1.7e308, 1.7e308]]), [[0, 255]]),
        "not finite": (np.array([[math.nan, -math.inf, 0.25, math.inf]]), [[0, 0, 64, 255]]),
        "constant": (np.full((1, 2), 7.0), [[255, 255]]),
        "nested lists": ([[0, 9], [3, 255]], [[0, 9], [3, 255]]),
        "batch": (torch.stack([CHW, CHW.flip(1)]), row),
        "list": ([Image.fromarray(RGB), CHW.flip(1)], row),
        "pil": (Image.fromarray(RGB), RGB),
        "pil.cmyk": (Image.fromarray(RGB).convert("CMYK"), RGB),
        "pil.float": (Image.fromarray(GREY.astype(np.float32) / 255), GREY),
        "größe": (Figure((1, 1), dpi=9, facecolor="red"), np.tile([255, 0, 0, 255], (9, 9, 1))),
    }
    results = in_one_step(tmp_path, lambda run: [run.log_image(n, c[0]) for n, c in cases.items()])
    for name, (_, pixels) in cases.items():
        with Image.open(results / "images" / name / f"{FIRST}.png") as image:
            np.testing.assert_array_equal(np.asarray(image), pixels, name)


def assert_counts(histogram, values):
    finite = [value for value in values if math.isfinite(value)]
    assert histogram["nonfinite"] == len(values) - len(finite)
    assert (histogram["min"], histogram["max"]) == (
        min(finite, default=None),
        max(finite, default=None),
    )
    assert sum(histogram["counts"]) == len(finite) and len(histogram["counts"]) <= 64
    inner = [-math.inf, *histogram["edges"][1:-1], math.inf] if finite else []
    assert histogram["counts"] == [sum(a <= v < b for v in finite) for a, b in pairwise(inner)]
    assert all(histogram["edges"][0] <= value <= histogram["edges"][-1] for value in finite)


def test_histograms_of_all_their_forms(tmp_path):
    normal = torch.randn(9, 11, generator=torch.Generator().manual_seed(0))
    cases = {
        "layers.0.weight": torch.nn.Parameter(normal.T),
        "layers.0.bias": normal.bfloat16(),
        "float8": normal.to(torch.float8_e4m3fn),
        "sparse": normal.relu().to_sparse(),
        "mask": normal > 0,
        "labels": torch.arange(10),
        "odd": torch.tensor([math.nan, 1, -math.inf, 2]),
        "all nan": torch.full((3,), math.nan),
        "constant": torch.zeros(5),
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 3),
    }
    long = np.random.default_rng(0).normal(size=2**21 + 5) * np.linspace(0, 9, 2**21 + 5)
    others = {"long": long, "list": [1, 2.5], "ragged": [cases["layers.0.weight"], normal[0]]}
    results = in_one_step(
        tmp_path, lambda run: [run.log_histogram(*case) for case in (cases | others).items()]
    )

    def read(name):
        return json.loads((results / "histograms" / name / f"{FIRST}.json").read_text())

    for name, values in cases.items():
        assert_counts(read(name), values.to_dense().double().flatten().tolist())
    assert_counts(read("list"), [1, 2.5])
    assert_counts(read("ragged"), [*normal.flatten().tolist(), *normal[0].tolist()])
    assert read("long")["counts"] == np.histogram(long, read("long")["edges"])[0].tolist()
    assert len(read("long")["counts"]) >= 32


@given(st.lists(st.floats() | st.floats(0, 1e-320) | st.floats(1, 1 + 1e-15)), st.integers(0, 9))
@example([-1.7976931348623157e308, -5e-324, 1.7976931348623157e308], 1)
def test_any_values_counted_in_parts_are_counted_right(values, cut):
    whole = count_values(values, "").histogram()
    assert (
        add_up(count_values(part, "") for part in (values[:cut], values[cut:])).histogram() == whole
    )
    assert_counts(json.loads(whole.encode()), values)


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("image", "a", torch.zeros(8, 5, 5), r"shape \(8, 5, 5\).*images\[:, None\]"),
        ("image", "a", torch.zeros(5), "must be H×W"),
        ("image", "a", torch.zeros(0, 5), "must have 1 to"),
        ("image", "a", torch.zeros(1).expand(10**6, 10**6), "must have 1 to"),
        ("image", "a", "cat.png", "real numbers, not str"),
        ("image", "a", [GREY, GREY.T], "different sizes"),
        ("histogram", "a", torch.zeros(2, dtype=torch.complex64), "a complex tensor"),
        ("histogram", "a", None, "not NoneType"),
        ("histogram", "a", [[1], [2, 3]], "no array of numbers"),
        ("text", "a", b"bytes", "must be a str"),
        ("text", 3, "", "takes a name first"),
        ("text", "x" * 201, "", "more than 200 bytes"),
        ("text", "a-step-000000009", "", "holds a step"),
        *(("text", name, "", "no path inside") for name in ("", "/a", "../a", "a//b", "a\0")),
    ],
)
def test_the_rest_is_refused(tmp_path, kind, name, value, message):
    with pytest.raises(InputError, match=message):
        in_one_step(tmp_path, lambda run: getattr(run, f"log_{kind}")(name, value))
    assert not files(tmp_path)


class Everywhere(Callback):
    """Logs a text and a number from each hook."""

    def log(self, run, hook):
        run.log_text(hook, "to be replaced")
        run.log_text(hook, f"{run.step} from {run.rank} ✓")
        run.log(f"number/{hook}", run.step)

    def on_fit_start(self, run):
        self.log(run, "on_fit_start")

    def on_batch_start(self, run):
        self.log(run, "on_batch_start")

    def on_step_end(self, run):
        self.log(run, "on_step_end")

    def on_validation_end(self, run, metrics):
        self.log(run, "on_validation_end")

    def on_log(self, run, values):
        if "train/loss" in values:
            self.log(run, "on_log")

    def on_fit_end(self, run):
        self.log(run, "on_fit_end")


def test_media_go_where_numbers_go_through_a_crash_a_signal_and_other_ranks(tmp_path):
    def job(*callbacks, max_steps=9):
        return toy.job(
            tmp_path, cosine=False, callbacks=[Everywhere(), *callbacks], max_steps=max_steps
        )

    with pytest.raises(SystemExit):  # It has to leave before this step's validation.
        job(toy.At(5, lambda run: signal.raise_signal(signal.SIGTERM))).fit()
    with pytest.raises(toy.Crash):
        job(toy.At(9, toy.crash)).fit()
    assert "texts/on_step_end/step-000000009.txt" in files(tmp_path)
    ranks.results(2, lambda rank: job(max_steps=7).fit())
    job().validate()
    expected = {
        f"texts/{key[7:]}/step-{line['step']:09d}.txt": f"{value:.0f} from 0 ✓".encode()
        for line in support.read_log(tmp_path)
        for key, value in line.items()
        if key.startswith("number/")
    }
    assert len(expected) == 1 + 7 + 7 + 2 + 2 + 1
    assert files(tmp_path) == expected


def test_a_sharded_tensor_has_the_histogram_of_the_whole_and_no_rank_waits(tmp_path):
    from torch.distributed import tensor as dt

    whole = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    whole *= torch.tensor([[1], [100], [0.01]])

    def main(rank):
        def log(run):
            line, square = dt.init_device_mesh("cpu", (4,)), dt.init_device_mesh("cpu", (2, 2))
            sharded = dt.distribute_tensor(whole, line, [dt.Shard(0)])  # Rank 3 has none of it.
            hybrid = dt.distribute_tensor(whole, square, [dt.Replicate(), dt.Shard(1)])
            for name, values in {"whole": whole, "sharded": sharded, "hybrid": hybrid}.items():
                run.log_histogram(name, values)
            if run.rank == 0:
                run.log_histogram("alone", sharded)
            with pytest.raises(InputError, match="full_tensor"):
                run.log_image("image", sharded)

        with warnings.catch_warnings(record=True, action="always", category=OnwardWarning) as said:
            toy.job(
                tmp_path, callbacks=[toy.At(1, log)], max_steps=1, grad_agg_freq=4, cosine=False
            ).fit()
        return [str(warning.message) for warning in said]

    assert "'alone' is left out" in " ".join(ranks.results(4, main)[0])
    found = files(tmp_path)
    assert found.keys() == {f"histograms/{n}/{FIRST}.json" for n in ("whole", "sharded", "hybrid")}
    [content] = {*found.values()}
    assert_counts(json.loads(content), whole.flatten().tolist())
