import pytest

from onward.errors import InputError
from onward.yaml_jobs.compose import compose


def ramp_after(job, *overrides, written="{200: 2, 600: 3}"):
    text = job.read_text(encoding="utf-8")
    job.write_text(text.replace("max_steps: 6", f"grad_agg_schedule: {written}"), encoding="utf-8")
    typed = [override.replace("KEY", "training.grad_agg_schedule") for override in overrides]
    return dict(compose(str(job), typed).training.grad_agg_schedule)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {200: 2, 600: 3}),
        (["KEY={5: 2, 1e3: 4}"], {5: 2, 1000: 4}),
        (["+KEY={5:2}"], {5: 2, 200: 2, 600: 3}),
        (["KEY.200=4", "KEY.300=5"], {200: 4, 300: 5, 600: 3}),
        (["++KEY.200=4", "+KEY.300=5"], {200: 4, 300: 5, 600: 3}),
        (["KEY.200=${training.batch_size}", "training.batch_size=7"], {200: 7, 600: 3}),
        (["~KEY.200"], {600: 3}),
        (["KEY.600=null"], {200: 2}),
        (["KEY={}"], {}),
        (["KEY=null"], {}),
        (["~KEY", "KEY.7=3"], {7: 3}),
    ],
)
def test_a_ramp_is_replaced_added_to_changed_and_cleared(job, overrides, expected):
    assert ramp_after(job, *overrides) == expected


def test_a_step_that_the_file_has_in_quotes(job):
    assert ramp_after(job, "KEY.200=4", written='{"200": 2}') == {200: 4}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("KEY=3", "must be batches by step"),
        ("KEY=[3]", "must be batches by step"),
        ("KEY={5: 2", "Could not read the override"),
        ("KEY", "Could not read the override"),
        ("KEY.soon=2", "A key of training.grad_agg_schedule must be a whole number"),
        ("KEY.200=0", r"grad_agg_schedule\[200\] must be a whole number"),
        ("~KEY.300", "no 300 to remove. It has 200, 600"),
    ],
)
def test_a_bad_ramp_is_named(job, override, message):
    with pytest.raises(InputError, match=message):
        ramp_after(job, override)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("KEY.50.a=9", {0: {"a": 1}, 50: {"a": 9, "b": 3}}),
        ("+KEY.70={b: 1}", {0: {"a": 1}, 50: {"a": 2, "b": 3}, 70: {"b": 1}}),
        ("~KEY.50.b", {0: {"a": 1}, 50: {"a": 2}}),
        ("~KEY.50", {0: {"a": 1}}),
    ],
)
def test_the_stages_of_a_mixture(job, override, expected):
    stages = "mix: {weights: {0: {a: 1}, 50: {a: 2, b: 3}}, again: '${mix.weights}'}\n"
    job.write_text(job.read_text(encoding="utf-8") + stages, encoding="utf-8")
    assert compose(str(job), [override.replace("KEY", "mix.weights")]).mix.weights == expected
