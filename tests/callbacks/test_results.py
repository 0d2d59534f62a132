"""What callbacks write to results/, and what they may not change."""

import pytest
import ranks
import toy

from onward import Callback
from onward.errors import InputError


class Notes(Callback):
    def on_step_end(self, run):
        run.write_result("notes/é.txt", f"{run.step} from {run.rank} ✓")
        run.write_result("raw", bytes([run.step]))


def results(run_dir):
    folder = run_dir / "results"
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_results_are_written_once_and_rewind_with_the_log(tmp_path):
    with pytest.raises(toy.Crash):
        toy.job(tmp_path, cosine=False, callbacks=[Notes(), toy.At(8, toy.crash)]).fit()
    job = {"max_steps": 6, "cosine": False, "callbacks": [Notes()]}
    ranks.results(2, lambda rank: toy.job(tmp_path, **job).fit())
    expected = {f"notes/é/step-00000000{n}.txt": f"{n} from 0 ✓".encode() for n in range(1, 7)}
    expected |= {f"raw/step-00000000{n}": bytes([n]) for n in range(1, 7)}
    assert results(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "content"), [("../a.txt", ""), ("/a.txt", ""), ("", ""), ("a.txt", [1])]
)
def test_a_bad_result_is_refused(tmp_path, name, content):
    writer = toy.At(1, lambda run: run.write_result(name, content))
    with pytest.raises(InputError, match="result"):
        toy.job(tmp_path, callbacks=[writer]).fit()


def test_the_runs_progress_is_read_only():
    with pytest.raises(AttributeError, match="is_last_step"):
        toy.job(callbacks=[toy.At(1, lambda run: setattr(run, "is_last_step", True))]).fit()
