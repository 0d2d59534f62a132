"""The ways to call `run.log`."""

import toy


def test_keywords_are_logged_beside_a_key_or_a_dict():
    def log(run):
        run.log("a/b", 1, c=2)
        run.log({"d/e": 3}, f=4)

    metrics = toy.job(callbacks=[toy.At(1, log)], max_steps=2).fit().metrics
    assert [metrics[key] for key in ("a/b", "c", "d/e", "f")] == [1, 2, 3, 4]
