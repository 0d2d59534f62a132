"""Reading a job's YAML and its overrides."""

import codecs

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from onward.conf import as_training_conf
from onward.errors import InputError
from onward.yaml_jobs.compose import MAX_YAML_BYTES, as_text, compose


def read(job, *overrides):
    return OmegaConf.to_container(compose(str(job), overrides), resolve=True)


def edit(job, old, new):
    text = job.read_text(encoding="utf-8")
    assert old in text
    job.write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: f"---\n{text}...".encode(),
        lambda text: text.replace("\n", "  \n\n").encode(),
    ],
    ids=["bom-crlf", "utf-16", "cr", "markers", "blanks"],
)
def test_a_file_reads_the_same_however_it_was_saved(job, save):
    clean = read(job)
    job.write_bytes(save(job.read_text(encoding="utf-8")))
    assert read(job) == clean


def test_scientific_notation_is_a_number(job):
    edit(job, "max_steps: 6", "max_steps: 1e5\n  grad_clip_max_norm: 1.0")
    config = read(job, "+optimizer.momentum=9e-1", "training.summary_freq=2e3", "data.count=1e2")
    training = config["training"]
    values = [config["optimizer"]["lr"], config["optimizer"]["momentum"], config["data"]["count"]]
    values += [training["max_steps"], training["summary_freq"], training["grad_clip_max_norm"]]
    assert repr(values) == "[0.001, 0.9, 100, 100000, 2000, 1.0]"


@pytest.mark.parametrize(
    "path", ["my runs/été (2), v=1", "1e-3", "007", "true", "[old] runs", "C:\\runs\\", "it's"]
)
def test_a_path_arrives_as_typed(path):
    assert compose("digits", [f"run_dir={path}"]).run_dir == path


@settings(max_examples=25)
@given(
    st.text("aé \\'\",=:#$()[]{}\n", max_size=8).map("x {}".format).filter(lambda t: "${" not in t)
)
def test_text_arrives_as_typed(text):
    assert compose("digits", [f"+note={text}"]).note == text


@given(st.text("a\\${}", max_size=8))
def test_saved_text_is_not_taken_for_an_interpolation(text):
    assert OmegaConf.create(as_text({"key": [text]})).key[0] == text


def test_cadences_follow_rec_results_freq(job):
    training = read(job, "training.rec_results_freq=7", "training.rec_monitor_freq=epoch")[
        "training"
    ]
    assert (training["rec_validation_freq"], training["rec_monitor_freq"]) == (7, "epoch")


def test_a_list_of_loggers_replaces_the_files_mapping(job):
    edit(job, "# Régression", "loggers: {board: tensorboard, table: csv}")
    assert read(job, "loggers.board=null")["loggers"] == {"board": None, "table": "csv"}
    assert read(job, "loggers=[csv]")["loggers"] == ["csv"]


def test_defaults_and_interpolations(job):
    variant = job.with_name("wide.yaml")
    variant.write_text("defaults: [job, _self_]\nsize: 32\nmodel:\n  width: ${size}\n")
    config = read(variant, "size=64")
    assert config["model"] == {"_target_": "mine.Net", "width": 64}
    assert (config["training"]["max_steps"], config["run_dir"]) == (6, "runs/wide")


def test_a_variant_of_a_job_with_a_build_function(job):
    training = "{test_function: legendre, batch_size: 1e2}"
    job.write_text(f"build: mine.build\nphysics: {{speed: 2}}\ntraining: {training}", "utf-16")
    variant = job.with_name("fast.yaml")
    variant.write_text("defaults: [job]\nphysics: {speed: 3}\ntraining: {max_steps: 5}")
    config = read(variant)
    assert (config["build"], config["physics"]) == ("mine.build", {"speed": 3})
    assert (config["training"]["use_quadratures"], config["training"]["batch_size"]) == (False, 100)
    assert "loss" not in config


@pytest.mark.parametrize("start", ["training=variational_training ", "+"])
def test_a_command_can_make_the_training_variational(job, start):
    config = compose(str(job), f"{start}training.test_function=legendre".split())
    assert as_training_conf(config.training).test_function == "legendre"


def test_config_groups_of_ones_own(job):
    (job.parent / "optimizer").mkdir()
    for name in ("Adam", "AdamW"):
        (job.parent / "optimizer" / f"{name}.yaml").write_text(f"_target_: torch.optim.{name}")
    variant = job.with_name("grouped.yaml")
    variant.write_text("defaults: [job, {optimizer: Adam}]")
    assert read(variant)["optimizer"] == {"_target_": "torch.optim.Adam", "lr": 0.001}
    assert read(variant, "optimizer=AdamW")["optimizer"]["_target_"] == "torch.optim.AdamW"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.max_step=3", "no key 'training.max_step'. Did you mean 'training.max_steps'"),
        ("+training.max_step=3", "no key 'max_step'. Did you mean 'max_steps'"),
        ("model.widht=3", r"Did you mean 'model.width'\? .* write \+model.widht="),
        ("model={widht: 3}", "no key 'model.widht'. Did you mean 'model.width'"),
        ("optimiser.lr=1", "no key 'optimiser.lr'. Did you mean 'optimizer.lr'"),
        ("loggers=[csv", r"Could not read the override 'loggers=\[csv'"),
        ("training=variational", "no config 'training/variational'. .*'variational_training'"),
        ("+trainng.seed=1", "unknown section 'trainng'. Did you mean 'training'"),
        ("training.summary_freq=-1", "summary_freq must be a whole number of at least 1"),
        ("training.max_steps=1.5", "training.max_steps: Value '1.5'"),
        ("training.amp_dtype=float8", 'amp_dtype must be "float16" or "bfloat16"'),
        ("stop_criterion.mode=best", 'mode must be "min" or "max"'),
        ("training=variational_training", "training.test_function needs a value"),
        ("training.test_function=legendre", "use VariationalTraining"),
        ("++training.use_quadratures=true", "use VariationalTraining"),
        ("training.use_quadratures=true", "use VariationalTraining"),
        ("stop_criterion=null", "keys of stop_criterion one by one"),
        ("optimizer.lr=0,001", "optimizer.lr is a number"),
        ("optimizer.lr=${nothing}", "optimizer.lr: .*'nothing' not found"),
        ("compile=maybe", "compile must be true or false"),
        ("run_dir=", "run_dir must be a path or null"),
        ("~run_dir", "run_dir can't be removed"),
        ("training.max_steps", "written key=value"),
        ("=3", "written key=value"),
    ],
)
def test_a_bad_override(override, message):
    with pytest.raises(InputError, match=message):
        compose("digits", [override])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_steps", "max_step", "no key 'training.max_step'. Did you mean 'max_steps'"),
        ("max_steps", "use_quadratures", "'training.use_quadratures'. .* use VariationalTraining"),
        ("optimizer:", "optimiser:", "unknown section 'optimiser'. Did you mean 'optimizer'"),
        ("loss: mine.loss_fn", "", "has no `loss:`"),
        ("  width: 8", "\twidth: 8", "line 4: .*spaces"),
        ("  width: 8", "\xa0\xa0width: 8", "line 4: .*no-break space"),
        ("_target_: mine.Net", "_target_:\xa0mine.Net", "line 3: .*no-break space"),
        ("# Régression", "build:\xa0mine.build\n\n# The parts", "line 1: .*no-break space"),
        ("# Régression", "```yaml", "line 1: .*Remove the lines with"),
        ("  width: 8", "  width: 8\n  width: 9", "line 5: .*duplicate key width"),
        ("count: 40", "count: [40", "line 12: this is not valid YAML"),
        ("count: 40", "count: ???", "data.count needs a value"),
        ("count: 40", "count: !!python/object/apply:os.getpid []", "line 11: this is not valid"),
        ("count: 40", "count: !!int x", "is not valid YAML"),
        ("# Régression", "defaults: base", "`defaults:` must be a list"),
        ("# Régression", "defaults: [absent]", "absent"),
        ("# Régression", "defaults: [job]", "includes itself"),
        ("# Régression", "stop_criterion: 3", "`stop_criterion:` must hold keys and values"),
        ("# Régression", "a: &a [*a]", "20,000 values"),
        ("# Régression", "a: " + "[" * 5000, "job.yaml"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file(job, old, new, message):
    edit(job, old, new)
    with pytest.raises(InputError, match=message):
        read(job)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must hold sections"),
        (b"- a list", "must hold sections"),
        (b"\n# R\xe9gression", "line 2: this is not UTF-8"),
        (b"#" * (MAX_YAML_BYTES + 1), "the limit is 1,048,576"),
        (
            b"a0: &a0 [0, 0]\n"
            + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "more than 20,000 values",
        ),
    ],
    ids=["empty", "list", "cp1252", "large", "aliases"],
)
def test_a_file_that_is_no_job(job, content, message):
    job.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(job)


def test_a_long_list_is_refused_before_the_rest_of_it_is_parsed(job, monkeypatch):
    job.write_text("a: [" + "1," * 500_000 + "]")
    scan = yaml.scanner.Scanner.fetch_more_tokens

    def scan_only_the_start(scanner):
        assert scanner.index < 50_000
        scan(scanner)

    monkeypatch.setattr(yaml.scanner.Scanner, "fetch_more_tokens", scan_only_the_start)
    with pytest.raises(InputError, match="more than 20,000 values"):
        read(job)


def test_values_are_counted_with_aliases_expanded_and_without_keys(job, monkeypatch):
    job.write_text("&k build: a.b\na: &a {x: 1, y: *k}\nb: [*a, *a]")  # 1 + 1 + 3 + 7 values
    monkeypatch.setattr("onward.yaml_jobs.yamlfile.MAX_YAML_NODES", 12)
    assert read(job)["b"] == [{"x": 1, "y": "build"}] * 2
    monkeypatch.setattr("onward.yaml_jobs.yamlfile.MAX_YAML_NODES", 11)
    with pytest.raises(InputError, match="more than 11 values"):
        read(job)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("digit", "no recipe 'digit'.* Did you mean 'digits'"),
        ("absent.yaml", "Could not read .*absent.yaml: No such file"),
        ("train.py", "python train.py"),
    ],
)
def test_a_job_that_is_not_there(name, message):
    with pytest.raises(InputError, match=message):
        compose(name)
