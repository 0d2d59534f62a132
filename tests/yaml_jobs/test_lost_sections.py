"""A section that an override replaces by a scalar or null, or removes."""

import pytest

from onward.errors import InputError
from onward.yaml_jobs.build import build_job
from onward.yaml_jobs.compose import compose


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("digits", "optimizer=1", r"optimizer is a section .* can't be 1\. .* optimizer.lr="),
        ("digits", "optimizer=adam", "optimizer is a section .* can't be 'adam'"),
        ("digits", "model=null", "model is a section .* can't be null"),
        ("digits", "~data", "data is a section .* can't be removed"),
        ("burgers", "data.adapt=2", r"data.adapt is a section .* data.adapt.pool="),
        ("flow", "flow=1", "folder flow beside the YAML file.* flow.KEY=VALUE"),
    ],
)
def test_a_bundled_recipe_names_the_section(recipe, override, message):
    with pytest.raises(InputError, match=message):
        build_job(compose(recipe, [override]))


def test_a_section_that_may_be_null_is_not_blamed_for_another_error():
    build_job(compose("wave", ["gauss_newton=null"]))
    with pytest.raises(TypeError, match="unexpected keyword argument 'pace'"):
        build_job(compose("wave", ["gauss_newton=null", "+optimizer.pace=1"]))


def test_a_folder_with_a_sections_name_is_explained(job):
    (job.parent / "data").mkdir()
    with pytest.raises(InputError, match="folder data beside the YAML file"):
        compose(str(job), ["data=null"])
