import pytest

from onward.errors import InputError
from onward.loggers import WandbLogger


def test_the_run_has_its_options_config_and_outcome(tmp_path, crash, read):
    crash(tmp_path / "mine", [WandbLogger("trial", tags=["a"], config={"note": 1})], 3)
    records = {r["type"]: r[r["type"]] for r in read.wandb_records(tmp_path / "mine")[::-1]}
    run, config = records["run"], records["run"]["config"]["update"]
    assert (run["project"], run["display_name"], run["tags"]) == ("trial", "mine", ["a"])
    assert (config["training.max_steps"], config["note"]) == (20, 1)
    assert records["exit"]["exit_code"] == 1


def test_a_file_torn_in_a_later_block_is_continued_from_there(tmp_path, train, crash, read):
    def log_much(run):
        run.log({f"key{n}": run.step for n in range(300)})

    train(tmp_path, [WandbLogger()], log_much, max_steps=10)
    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    whole = file.read_bytes()
    assert len(whole) > 2 * 2**15
    file.write_bytes(whole[: 2**15 + 5000])
    assert 1 < len(read.wandb(tmp_path)["key0"]) < 9
    train(tmp_path, [WandbLogger()], log_much, max_steps=12)
    assert read.wandb(tmp_path)["key0"] == [(step, step) for step in range(1, 13)]


def test_a_misspelt_option_is_an_error_at_once():
    with pytest.raises(InputError, match="Did you mean 'entity'"):
        WandbLogger(entiti="me")


@pytest.mark.parametrize("synced", [False, True])
def test_a_file_that_we_have_no_note_of_gives_each_step_once(tmp_path, train, crash, read, synced):
    """As a kill leaves it, and as the first release did."""
    crash(tmp_path, [WandbLogger()], 14)
    [note], [file] = tmp_path.glob("wandb/onward-*"), tmp_path.glob("wandb/offline-run-*/*.wandb")
    note.unlink()
    before = file.read_bytes()
    if synced:
        file.with_suffix(".wandb.synced").touch()
    for max_steps in (20, 22):
        train(tmp_path, [WandbLogger()], max_steps=max_steps)
    assert [step for step, _ in read.wandb(tmp_path)["train/loss"]] == list(range(1, 23))
    assert (file if synced else file.with_suffix(".wandb.superseded")).read_bytes() == before
