import json

import pytest
import support
import text_support

SHORT_PHYSICS = ["optimizer.adam_steps=3"]


def overrides(recipe, folder):
    if recipe in ("gpt", "flow"):
        return [f"data.path={text_support.write_text(folder / 'text.txt', 600)}"]
    if recipe == "pretrain":
        text = text_support.write_text(folder / "text.txt", 600)
        paths = [f"data.sources.{name}.path={text}" for name in ("plays", "code", "manual")]
        return [*paths, "training.grad_agg_schedule={3: 2}"]
    if recipe == "finetune":
        records = ({"prompt": f"Send {n} apples.", "completion": f"{n} sent."} for n in range(20))
        (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        model = text_support.write_model(folder / "model")
        return [f"data.path={folder / 'data.jsonl'}", f"model.name={model}"]
    if recipe == "qm9":
        return [f"data.path={support.shared_data('qm9/qm9_random_12k.npz')}"]
    if recipe == "video":
        return [f"data.path={support.shared_data('video')}"]
    if recipe == "wave":
        return ["gauss_newton.adam_steps=3"]
    return {"burgers": SHORT_PHYSICS, "poisson": SHORT_PHYSICS}.get(recipe, [])


@pytest.mark.parametrize(
    "recipe",
    [
        *("digits", "qm9", "gpt", "finetune", "pretrain", "flow", "video"),
        *("burgers", "poisson", "wave", "allen_cahn", "cavity"),
    ],
)
def test_a_recipe_resumes_exactly_and_is_scored_again(tmp_path, monkeypatch, recipe):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    given = ["training.device=cuda", "training.ntk.run_freq=3", *overrides(recipe, tmp_path)]
    straight, resumed = text_support.train_straight_and_resumed(tmp_path, recipe, *given)
    support.assert_same_run(resumed, straight)
    assert text_support.results(resumed) == text_support.results(straight)

    printed = support.onward("evaluate", resumed, "--json", "--batches=2")
    scores = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    key = "validation/plays/loss" if recipe == "pretrain" else "validation/loss"
    assert scores[key] == pytest.approx(support.read_log(straight)[-1][key])
