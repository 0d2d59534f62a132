from dataclasses import asdict, replace

import hydra
import pytest
import toy
import yaml
from omegaconf import OmegaConf

import onward
from onward import (
    NTKConf,
    StopCriterionConf,
    TrainingConf,
    VariationalTraining,
    register_training_configs,
)
from onward.conf import as_training_conf
from onward.errors import InputError


def cadences(conf):
    kinds = ("validation", "inference", "monitor", "constraint")
    return [getattr(conf, f"rec_{kind}_freq") for kind in kinds]


def test_four_cadences_follow_rec_results_freq_in_python():
    assert cadences(TrainingConf()) == [1000] * 4
    conf = TrainingConf(rec_results_freq=50, rec_monitor_freq=7)
    assert cadences(conf) == [50, 50, 7, 50]
    assert cadences(replace(conf, rec_results_freq="epoch")) == ["epoch", "epoch", 7, "epoch"]
    conf.rec_inference_freq = 3
    conf.rec_results_freq = 9
    assert cadences(conf) == [9, 3, 7, 9]


@pytest.mark.parametrize(
    ("group", "more", "kind"),
    [
        ("default_training", [], TrainingConf),
        ("variational_training", ["training.test_function=rbf"], VariationalTraining),
    ],
)
def test_they_follow_it_in_hydra(group, more, kind):
    register_training_configs()
    overrides = [f"+training={group}", "+stop_criterion=default_stop_criterion", *more]
    overrides += ["training.rec_results_freq=50", "training.rec_monitor_freq=epoch"]
    with hydra.initialize(version_base=None):
        config = hydra.compose(overrides=overrides)
    conf = OmegaConf.to_object(config.training)
    assert cadences(config.training) == cadences(conf) == [50, 50, "epoch", 50]
    assert type(conf) is kind and OmegaConf.to_object(config.stop_criterion) == StopCriterionConf()


def test_the_saved_config_reads_back(tmp_path):
    trainer = toy.job(tmp_path, grad_clip_max_norm=1e-5, max_steps=1)
    trainer.fit()
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())["training"]
    assert saved == asdict(trainer.conf) and TrainingConf(**saved) == trainer.conf
    assert OmegaConf.structured(trainer.conf).grad_clip_max_norm == 1e-5


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (TrainingConf, {"max_step": 1}, "no key 'max_step'. Did you mean 'max_steps'"),
        (TrainingConf, {"summary_freq": -1}, 'summary_freq.*at least 1.*"epoch", not -1'),
        (TrainingConf, {"rec_results_freq": "epochs"}, "rec_results_freq"),
        (TrainingConf, {"batch_size": 2.5}, "whole number"),
        (TrainingConf, {"max_steps": True}, "whole number"),
        (TrainingConf, {"amp_dtype": "fp16"}, '"float16" or "bfloat16"'),
        (TrainingConf, {"amp": "false"}, "true or false"),
        (TrainingConf, {"on_nonfinite": "ignore"}, '"stop" or "skip"'),
        (TrainingConf, {"grad_clip_max_norm": float("nan")}, "above 0"),
        (TrainingConf, {"ntk": {"use": True}}, "use_ntk"),
        (TrainingConf, {"test_function": "legendre"}, "use VariationalTraining"),
        (TrainingConf, {"use_quadratures": True}, "use VariationalTraining"),
        (lambda **keys: as_training_conf(keys), {"use_quadratures": True}, "VariationalTraining"),
        (NTKConf, {"run_freq": 0}, "run_freq"),
        (VariationalTraining, {}, "needs test_function"),
        (StopCriterionConf, {"mode": "minimum"}, '"min" or "max"'),
        (StopCriterionConf, {"min_delta": -1}, "at least 0"),
    ],
)
def test_a_bad_config_is_refused_when_built(kind, settings, message):
    with pytest.raises(InputError, match=message):
        kind(**settings)


def test_configs_take_keywords_only():
    with pytest.raises(TypeError):
        TrainingConf(100)


def test_every_export_resolves():
    assert [getattr(onward, name).__name__ for name in onward.__all__] == onward.__all__
