import base64
import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from itertools import pairwise
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import support
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from onward import Callback, Trainer, TrainingConf, TrainState, setup
from onward.errors import InputError
from onward.report import write_report
from onward.runfolder.folder import Attempt, RunFolder
from onward.runfolder.lineage import Fork, write_lineage

MARKUP = "\"'><img src=x onerror=document.body.remove()></script><!--&amp;"


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "img", "input"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def parse(html):
    parser = Parser()
    parser.feed(html.strip())
    return parser.tree.close()


def report(*runs):
    output = runs[0].parent / "report.html"
    write_report(runs, output)
    return parse(output.read_text("utf-8"))


def text(element):
    return "".join(element.itertext())


def table(page, name):
    rows = page.findall(f".//table[@id='{name}']/tbody/tr")
    return {text(row[0]): [text(cell) for cell in row[1:]] for row in rows}


def charts(page):
    return {text(chart[0][0]): chart for chart in page.findall(".//figure[@class='chart']")}


def drawn(chart, kind, run=0, scale="linear"):
    """The points of a path in the units of the data, read off the axes as a person would."""
    svg = chart.find(f"svg[@class='{scale}']")

    def number(label):
        return float(label.translate(str.maketrans({"k": "e3", "M": "e6", "G": "e9"})))

    def axis(name, offset, logarithmic=False):
        ticks = [
            (float(t.get(name)) - offset, number(t.text))
            for t in svg.findall(f"text[@class='{name}']")
        ]
        (a, low), (b, high) = ticks[0], ticks[-1]
        if logarithmic:
            return lambda at: low * (high / low) ** ((at - a) / (b - a))
        return lambda at: low + (high - low) * (at - a) / (b - a)

    path = svg.find(f"g[@data-run='{run}']/path[@class='{kind}']")
    points = re.findall(r"[ML]([\d.]+) ([\d.]+)", "" if path is None else path.get("d"))
    x, y = axis("x", 0), axis("y", 4, scale == "log")
    return [(x(float(a)), y(float(b))) for a, b in points]


def train(run_dir, fail_at=None, **options):
    class Script(Callback):
        def on_step_end(self, run):
            run.log(falling=10 ** (-run.step / 4))
            assert run.step != fail_at

    conf = TrainingConf(max_steps=20, summary_freq=1, save_network_freq=5, **options)
    setup(conf)
    model = torch.nn.Linear(2, 1)
    Trainer(
        TrainState(model, torch.optim.SGD(model.parameters(), 0.1)),
        lambda model, batch: model(batch).square().mean(),
        torch.randn(16, 2),
        conf,
        run_dir=run_dir,
        callbacks=[Script()],
    ).fit()
    return run_dir


def make_run(run_dir, lines=(), config=None):
    """A run folder with a log that no training would give."""
    folder = RunFolder(run_dir)
    folder.add_attempt(Attempt(0, 0, None, 1, "cpu", "finished"))
    folder.write_config(config or {})
    folder.log.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return run_dir


def add_picture(path, shade=0, size=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (size, size), shade).save(path, "PNG", compress_level=0)


def pictures(page):
    return {
        text(figure[0][0]): {
            int(image.get("data-step")): Image.open(
                io.BytesIO(base64.b64decode(image.get("src").partition(",")[2]))
            ).getpixel((0, 0))
            for image in figure.iter("img")
        }
        for figure in page.findall(".//figure[@class='picture']")
    }


def test_two_runs_are_overlaid_with_their_marks_and_differences(tmp_path):
    with pytest.raises(AssertionError):
        train(tmp_path / "a", fail_at=13)
    runs = [train(tmp_path / "a"), train(tmp_path / "b", seed=1)]
    page = report(*runs)

    assert charts(page).keys() == {"train/loss", "train/lr", "falling"}
    loss = charts(page)["train/loss"]
    logs = [[line["train/loss"] for line in support.read_log(run)] for run in runs]
    for index, log in enumerate(logs):
        steps, values = zip(*drawn(loss, "curve", index), strict=True)
        assert steps == pytest.approx(range(1, 21), abs=0.01)
        assert values == pytest.approx(log, abs=max(map(max, logs)) / 500)
        assert [round(x) for x, _ in drawn(loss, "checkpoint", index)] == [5, 10, 15, 20]
    assert [round(x) for x, _ in drawn(loss, "restart", 0)] == [10]
    assert drawn(loss, "restart", 1) == []

    falling = charts(page)["falling"]
    assert "checked" in falling.find(".//input").attrib
    values = [value for _, value in drawn(falling, "curve", scale="log")]
    assert values == pytest.approx([10 ** (-step / 4) for step in range(1, 21)], rel=0.02)

    assert table(page, "differences") == {"training.seed": ["0", "1"]}
    assert table(page, "config")["training.max_steps"] == ["20", "20"]
    assert table(page, "record")["iterations"] == ["20", "20"]
    assert table(page, "runs")["a"][0] == "finished at step 20 of 20"


def test_a_million_records_stay_light_keep_their_spikes_and_need_no_torch(tmp_path):
    run = make_run(tmp_path / "run")
    odd = {123_457: 9, 765_431: -7, 500_001: "null"}
    with (run / "metrics.jsonl").open("w") as log:
        log.writelines(
            f'{{"step": {n}, "x": {odd.get(n, n % 97 / 97)}}}\n' for n in range(1, 10**6 + 1)
        )
    output = tmp_path / "page.html"
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "onward",
        "report",
        run,
        "--output",
        output,
    ]
    imports = support.run(*command)
    assert "onward.report" in imports and " torch\n" not in imports
    assert output.stat().st_size < 50_000

    chart = charts(parse(output.read_text("utf-8")))["x"]
    [trace] = json.loads(chart.get("data-points"))
    points = dict(zip(trace["steps"], trace["values"], strict=True))
    assert (points[123_457], points[765_431], min(points), max(points)) == (9, -7, 1, 10**6)
    assert max(b - a for a, b in pairwise(points)) < 10**6 / 100
    assert max(drawn(chart, "curve"), key=lambda p: p[1]) == pytest.approx((123_457, 9), rel=0.01)
    assert "1 not finite, the first at step 500001" in text(chart)


@given(values=st.lists(st.floats() | st.floats(0, 1) | st.integers(), min_size=1, max_size=5))
def test_any_numbers_are_drawn_inside_the_chart(values, tmp_path_factory):
    lines = [{"step": step, "x": value} for step, value in enumerate(values)]
    chart = charts(report(make_run(tmp_path_factory.mktemp("any") / "run", lines)))["x"]
    for svg in chart.iter("svg"):
        paths = svg.findall(".//path[@class='curve']")
        points = [p.split() for path in paths for p in re.split("[ML]", path.get("d"))[1:]]
        assert len(points) == sum(map(math.isfinite, values))
        assert all(0 <= float(x) <= 420 and 0 <= float(y) <= 230 for x, y in points)
        labels = [label.text for label in svg.findall("text[@class='y']")]
        assert 2 <= len(labels) == len({*labels}) <= 10


@pytest.fixture
def marked_up(tmp_path):
    name = MARKUP.replace("/", "")
    lines = [{"step": step, f"{MARKUP}/{MARKUP}": step} for step in (1, 2)]
    runs = [make_run(tmp_path / name, lines, {MARKUP: MARKUP}), make_run(tmp_path / "plain")]
    for step in (1, 2):
        add_picture(runs[0] / "results" / f"{name}-step-{step:09d}.png")
    folder = RunFolder(runs[0])
    folder.add_attempt(Attempt(0, 2, 9, 1, MARKUP, "failed", MARKUP))
    return runs


def assert_text_stayed_text(page, runs):
    assert [*charts(page)] == [f"{MARKUP}/{MARKUP}"]
    assert table(page, "differences") == {MARKUP: [json.dumps(MARKUP), "–"]}
    assert table(page, "runs")[runs[0].name][0] == f"failed at step 2 of 9 ({MARKUP})"
    assert [*pictures(page)] == [runs[0].name]
    assert len([*page.iter("script")]) == 1
    for element in page.iter():
        assert not {"onerror", "href"} & element.attrib.keys()
        assert element.get("src", "data:").startswith("data:")


def test_users_text_stays_text_and_nothing_is_fetched(marked_up):
    assert_text_stayed_text(report(*marked_up), marked_up)


def in_chromium(runs, reader):
    """The page after the script `reader` has acted on it. The page's policy has to name that
    script, or it would not run."""
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium")
    page = runs[0].parent / "report.html"
    write_report(runs, page)
    html = page.read_text("utf-8").replace("script-src ", "script-src 'nonce-reader' ")
    page.write_text(
        html.replace("</body>", f'<script nonce="reader">{reader}</script></body>'), "utf-8"
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync enable-logging=stderr dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split())]
    command += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={runs[0].parent / 'profile'}",
    ]
    done = subprocess.run(
        [*command, page.as_uri()], capture_output=True, encoding="utf-8", check=True
    )

    assert "CONSOLE" not in done.stderr
    shown = parse(done.stdout)
    body = shown.find("body")
    body.remove(body.findall("script")[-1])
    return shown


def test_in_chromium(marked_up):
    reader = """
        const at = (selector) => document.querySelector(selector);
        const {right, y, height} = at("svg.linear").getBoundingClientRect();
        const pointer = {clientX: right - 5, clientY: y + 50};
        at("svg.linear").dispatchEvent(new PointerEvent("pointermove", pointer));
        at(".picture input").value = 0;
        at(".picture input").dispatchEvent(new Event("input"));
        at("[data-shows]").click();
        onload = () => document.body.dataset.seen = JSON.stringify({
            chart: height > 100,
            curve: getComputedStyle(at("[data-run]")).display,
            pictures: [...document.images].map((img) => [img.naturalWidth, img.offsetWidth > 0]),
        });
    """
    shown = in_chromium(marked_up, reader)
    body = shown.find("body")
    assert_text_stayed_text(shown, marked_up)
    assert text(body.find("div[@id='readout']")) == f"{marked_up[0].name}: 2 at step 2"
    assert text(body.find(".//output")) == "step 1"
    seen = {"chart": True, "curve": "none", "pictures": [[4, True], [4, False]]}
    assert json.loads(body.get("data-seen")) == seen


def test_smoothing_and_zoom_in_chromium(tmp_path):
    noise = np.random.default_rng(0).normal(size=20_001)
    short = {step: 5 + math.sin(step / 300) + noise[step] for step in range(5, 20_001, 5)}
    # Every stretch of this one has 0 and 50 as its extremes, but its mean is 1.
    lines = [{"step": n, "long": 50 * (n % 50 == 0), "train/lr": n % 2} for n in range(1, 20_001)]
    for step, value in short.items():
        lines[step - 1]["short"] = value
    lines[6099]["train/skipped"] = lines[99]["train/skipped"] = 1
    run = make_run(tmp_path / "run", lines)
    write_lineage(run, [Fork("base", 7000, [])])
    reader = """
        const at = (selector) => document.querySelector(selector);
        const figures = () => [...document.querySelectorAll(".chart")].map((one) => one.outerHTML);
        const set = (selector, value, event) => {
            at(selector).value = value;
            at(selector).dispatchEvent(new Event(event));
        };
        const seen = {first: figures()}, svg = at("svg.linear");
        svg.setPointerCapture = () => {};  // Only a real pointer can be captured.
        for (const [type, share] of [["down", 0.4], ["move", 0.3], ["up", 0.3]]) {
            const {x, y} = new DOMPoint(56 + 346 * share, 99).matrixTransform(svg.getScreenCTM());
            svg.dispatchEvent(new PointerEvent(`pointer${type}`, {clientX: x, clientY: y}));
        }
        seen.dragged = [at("#from").valueAsNumber, at("#to").valueAsNumber];
        set("#from", 6002, "change");
        set("#to", 8000, "change");
        seen.zoomed = figures();
        set("#smoothing", 0.8, "input");
        [seen.smoothed, seen.label] = [figures(), at("#memory").textContent];
        set("#smoothing", 0, "input");
        svg.dispatchEvent(new MouseEvent("dblclick"));
        svg.querySelector(".cursor").removeAttribute("transform");
        seen.last = figures();
        document.body.dataset.seen = JSON.stringify(seen);
    """
    seen = json.loads(in_chromium([run], reader).find("body").get("data-seen"))
    zoomed, smoothed = (charts(parse(f"<p>{''.join(seen[k])}</p>")) for k in ("zoomed", "smoothed"))
    assert seen["dragged"] == pytest.approx([6000, 8000], abs=70)
    assert seen["last"] == seen["first"]

    inside = [step for step in short if 6002 <= step <= 8000]
    steps, values = zip(*drawn(zoomed["short"], "curve"), strict=True)
    assert steps == pytest.approx([6002, *inside], abs=1)
    assert values[1:] == pytest.approx([short[step] for step in inside], abs=0.01)
    for kind, step in {"skipped": 6100, "fork": 7000}.items():
        assert [x for x, _ in drawn(zoomed["short"], kind)] == pytest.approx([step], abs=1)
    assert ["data-thinned" in zoomed[key].attrib for key in ("short", "long")] == [False, True]

    memory, (x, y) = float(seen["label"].split()[1]), np.array([*short.items()]).T
    means = [np.average(y[x <= at], weights=np.exp((x[x <= at] - at) / memory)) for at in inside]
    assert [v for _, v in drawn(smoothed["short"], "curve")[1:]] == pytest.approx(means, abs=0.003)
    assert all(0.85 < value < 1.15 for _, value in drawn(smoothed["long"], "curve"))
    assert drawn(smoothed["train/lr"], "curve") == drawn(zoomed["train/lr"], "curve")


def test_a_forks_lineage_is_listed_and_marked(tmp_path):
    lines = [{"step": step, "x": step} for step in range(1, 101)]
    runs = [
        make_run(tmp_path / "sweep" / name, lines, {"optimizer_settings": {"muon": {"lr": lr}}})
        for name, lr in {"base": 0.1, "fork": 0.2}.items()
    ]
    write_lineage(runs[1], [Fork("first", 20, []), Fork(MARKUP, 60, [MARKUP])])
    page = report(tmp_path / "sweep")
    assert table(page, "lineage") == {
        "fork": [MARKUP, "60", MARKUP],
        "which is from": ["first", "20", "none"],
    }
    marks = [[round(x) for x, _ in drawn(charts(page)["x"], "fork", run)] for run in (0, 1)]
    assert marks == [[], [20, 60]]
    assert table(page, "differences") == {"optimizer_settings.muon.lr": ["0.1", "0.2"]}


def test_skipped_steps_are_marks_and_a_list_and_no_curve(tmp_path):
    def page_with(skipped, steps):
        lines = [{"step": n, "x": 1, "train/skipped": int(n in skipped)} for n in range(1, steps)]
        return report(make_run(tmp_path / str(len(skipped)) / "run", lines))

    page = page_with({7, 30, 31, 32}, 50)
    assert [*charts(page)] == [*table(page, "last")] == ["x"]
    assert [round(x) for x, _ in drawn(charts(page)["x"], "skipped")] == [7, 30, 31, 32]
    assert table(page, "skipped") == {"run": ["4", "7, 30–32"]}

    assert table(page_with((), 30_000), "skipped") == {}
    count, listed = table(page_with(range(2, 30_000, 2), 30_000), "skipped")["run"]
    assert count == "14,999" and listed.endswith("398, 400 and 14,799 more, up to step 29998")
    none, many = ((tmp_path / name / "report.html").stat().st_size for name in ("0", "14999"))
    assert many - none < 20_000


def test_logged_images_texts_and_histograms_are_shown(tmp_path):
    def log(run):
        run.log_image("a/b.c", torch.full((2, 2), run.step))
        run.log_text(MARKUP.replace("/", ""), f"\n{run.step}{MARKUP}")
        run.log_text("long", "é" * 10**5)
        run.log_histogram("w", [run.step] * 9 + [0, math.nan])
        run.log_histogram("empty", [])

    options = {"run_dir": tmp_path / "run", "callbacks": [toy.At(1, log), toy.At(3, log)]}
    toy.dial(torch.ones(4), options=options, max_steps=3).fit()
    (tmp_path / "run/results/histograms/w/step-000000002.json").write_text('{"edges": [1]}')
    page = report(tmp_path / "run")
    assert pictures(page) == {"a/b.c": {1: 1, 3: 3}}
    marked, long = page.findall(".//figure[@class='text']")
    assert text(marked[0][0]) == MARKUP.replace("/", "")
    assert [div.text for div in marked.iter("div")] == [f"\n{step}{MARKUP}" for step in (1, 3)]
    assert text(long.find("div")) == "é" * 10**4 + "\n[The rest is in results/.]"

    empty, histogram = page.findall(".//figure[@class='histogram']")
    assert text(empty.find("p")) == "step 3: 0 values"
    assert text(histogram.find("p")) == "step 3: 10 values from 0 to 3, and 1 not finite"
    ticks = {tick.text: float(tick.get("x")) for tick in histogram.findall(".//text[@class='x']")}
    for ridge, step in zip(histogram.findall(".//path[@data-step]"), "13", strict=True):
        bars = re.findall(r"H([\d.]+)V([\d.]+)", ridge.get("d"))
        assert float(min(bars, key=lambda bar: float(bar[1]))[0]) == ticks[step]


def test_pictures_are_spread_over_the_run(tmp_path):
    results = make_run(tmp_path / "run") / "results"
    for step in range(10, 180, 10):
        add_picture(results / "validators" / "wave" / f"step-{step:09d}.png", shade=step)
    add_picture(results / "samples" / "step-000000003" / "grid.png", shade=3)
    add_picture(results / "no-step.png")
    add_picture(tmp_path / "private.png")
    (results / "link-step-000000001.png").symlink_to(tmp_path / "private.png")
    (results / "text-step-000000001.png").write_text("no picture")
    assert pictures(report(results.parent)) == {
        "samples/grid": {3: 3},
        "validators/wave": {step: step for step in range(10, 180, 20)},
    }


def test_large_pictures_give_way_to_each_series_newest(tmp_path):
    results = make_run(tmp_path / "run") / "results"
    for name in "abc":
        for step in (1, 2, 3):
            add_picture(results / f"{name}_step-{step:09d}.png", size=1500)  # 2.25 MB
    page = report(results.parent)
    assert pictures(page) == {name: {3: 0} for name in "abc"}
    assert "6 more in results/ are not shown" in text(page)


def test_thousands_of_keys_are_cut_short_and_it_says_so(tmp_path):
    page = report(make_run(tmp_path / "run", [{"step": 1} | {f"k{n}": 1 for n in range(3000)}]))
    assert len(charts(page)) == 1000
    assert "Only the first 1,000 keys are drawn" in text(page)


def test_runs_of_the_same_name_are_told_apart_and_an_empty_one_is_fine(tmp_path):
    runs = [make_run(tmp_path / part / "run") for part in "ab"]
    page = report(*runs, runs[0])
    assert [*table(page, "runs")] == ["a/run", "b/run"]
    assert "Nothing has been logged yet" in text(page)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, tmp_path):
    run = make_run(tmp_path / "run")
    (run / "config.yaml").write_text("a:\r\n  b: [1, é]\r\n  c: [{d: 2}]\r\n", encoding, newline="")
    assert table(report(run), "config") == {"a.b": ['[1, "é"]'], "a.c.0.d": ["2"]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("a: [", "not valid YAML"),
        ("- 1", "must hold sections"),
        ("a: &a [*a]", "more than 50,000 values"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "more than",
        ),
    ],
    ids=["syntax", "list", "cycle", "aliases"],
)
def test_a_bad_config_is_named(config, message, tmp_path):
    (make_run(tmp_path / "run") / "config.yaml").write_text(config)
    with pytest.raises(InputError, match=f"config.yaml.*{message}"):
        report(tmp_path / "run")


def test_wrong_paths_are_refused_and_nothing_is_written(tmp_path):
    run = make_run(tmp_path / "run", [{"step": 1, "x": 1}])
    for runs, output, message in [
        ([run, tmp_path / "absent"], tmp_path / "page.html", "doesn't exist"),
        ([], tmp_path / "page.html", "1 to 100 runs"),
        (run, tmp_path, "is no file"),
        (run, run / "metrics.jsonl", "must end in .html"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(runs, output)
    assert [*tmp_path.iterdir()] == [run]
    assert support.read_log(run) == [{"step": 1, "x": 1}]
