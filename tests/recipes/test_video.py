"""The video recipe, on files that the test makes."""

import json
import shutil

import av
import numpy as np
import pytest
import support
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from onward.cli.commands.export import export
from onward.cli.commands.inspect import inspect
from onward.errors import InputError
from onward.recipes.video import Denoiser, media
from onward.recipes.video.media import read_media
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

SMALL = ["model.width=16", "model.layers=2", "schedule.warmup_steps=5", "data.crop=16"]
SMALL += ["data.epoch=20", "data.held_out_patches=16", "training.save_network_freq=20"]
STEPS = "training.max_steps=300"  # An epoch is 8 + 8 + 4 patches, so these are 100 epochs.


def scene(seed, frames=1):
    """Flat tiles of colour, which drift downwards."""
    tiles = np.random.default_rng(seed).integers(30, 225, (7, 12, 1), dtype=np.uint8)
    picture = tiles.repeat(7, 0).repeat(7, 1)[:48, :80] + np.uint8([0, 10, 20])
    return np.stack([np.roll(picture, shift, 0) for shift in range(frames)])


def write_video(path, frames, codec="mpeg4", pixels="yuv420p"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        for frame in [*(av.VideoFrame.from_ndarray(f, format="rgb24") for f in frames), None]:
            container.mux(stream.encode(frame))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "clips [ü]").mkdir()
    write_video(folder / "clips [ü]" / "drift.MP4", scene(0, 10))
    Image.fromarray(scene(1)[0]).save(folder / "one.png")
    Image.fromarray(scene(2)[0]).save(folder / "two.JPG")
    for other in ("notes.txt", "._one.png"):
        (folder / other).write_text("no picture")
    return folder


def build(path, run_dir, *overrides):
    config = compose("video", [f"data.path={path}", f"run_dir={run_dir}", *SMALL, *overrides])
    job = build_job(config)
    return job, make_trainer(job, config)


def read(path):
    [frames] = read_media(path, (2, 256), 300)
    return frames.permute(0, 2, 3, 1).numpy()


def record(path, capsys):
    capsys.readouterr()
    inspect(path, as_json=True)
    found = json.loads(capsys.readouterr().out)["record"]
    return found["image_samples"], found["video_samples"], found["iterations"]


@pytest.fixture(scope="module")
def straight(folder, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("straight")
    job, trainer = build(folder, run_dir, STEPS)
    return run_dir, job, trainer.fit().metrics


@pytest.mark.parametrize(("kind", "first"), [("images", 0), ("clips", 1)])
def test_it_beats_the_noisy_input_and_a_blur(straight, kind, first):
    _, job, metrics = straight
    noisy, clean = zip(*(job.validation.dataset[i] for i in range(first, 16, 2)), strict=True)

    def psnr(guesses):
        return 10 * np.log10(1 / np.mean((np.stack(guesses) - np.stack(clean)) ** 2))

    with torch.no_grad():
        denoised = psnr([job.state.model(x, torch.arange(len(x)) == 0) for x in noisy])
    blurred = max(psnr([gaussian_filter(x, (0, 0, s, s)) for x in noisy]) for s in (0.5, 1, 2))
    assert metrics[f"validation/psnr_{kind}"] == pytest.approx(denoised, abs=1e-3)
    assert metrics[f"validation/noisy_psnr_{kind}"] == pytest.approx(psnr(noisy), abs=1e-3)
    assert psnr(noisy) == pytest.approx(20 * np.log10(255 / 25), abs=0.3)
    assert denoised > metrics[f"validation/blurred_psnr_{kind}"] >= blurred - 1e-3 > psnr(noisy)


def test_the_record_after_a_kill_a_resume_an_export_and_a_fine_tune(
    folder, straight, tmp_path, capsys
):
    run = tmp_path / "run"
    support.kill_after_a_checkpoint(run, "video", f"data.path={folder}", *SMALL, STEPS)
    assert support.checkpoint_steps(run)[-1] < 300
    build(folder, run, STEPS)[1].fit()
    support.assert_same_run(run, straight[0])
    export(run, tmp_path / "base.safetensors")
    assert record(tmp_path / "base.safetensors", capsys) == (1000, 1000, 300)

    start = f"init_from={tmp_path / 'base.safetensors'}"
    job, trainer = build(folder / "one.png", tmp_path / "tuned", start, "training.max_steps=4")
    assert "validation/psnr_clips" not in trainer.fit().metrics
    assert record(tmp_path / "tuned", capsys) == (1000 + 20 + 8, 1000, 304)
    assert job.state.model.get_training_stats().image_samples == 1028


def test_two_ranks_count_every_example_once(folder, tmp_path, capsys):
    arguments = [f"data.path={folder}", f"run_dir={tmp_path}", *SMALL, "training.max_steps=6"]
    support.onward("train", "video", *arguments, "--ranks", 2)
    assert record(tmp_path, capsys) == (20, 20, 6)


def test_frames_see_their_own_clip_and_no_other():
    torch.manual_seed(0)
    model, frames = Denoiser(8, 2), torch.rand(6, 3, 8, 8)
    together = model(frames, torch.tensor([1, 0, 0, 1, 1, 0]).bool())
    apart = [model(clip, torch.arange(len(clip)) == 0) for clip in frames.split([3, 1, 2])]
    torch.testing.assert_close(together, torch.cat(apart))
    assert not torch.allclose(together[:3], model(frames[:3], torch.ones(3).bool()), atol=1e-4)


def test_no_held_out_pixel_is_trained_on(tmp_path):
    columns = np.arange(100, dtype=np.uint8)[None].repeat(40, 0)
    Image.fromarray(columns).save(tmp_path / "columns.png")
    job, _ = build(tmp_path, "null")
    for data, expected in ((job.data, range(80)), (job.validation, range(80, 100))):
        seen = torch.cat([data.dataset[i][1].flatten() for i in range(1000)])
        assert (255 * seen).round().unique().tolist() == [*expected]


def test_images_as_people_have_them(tmp_path):
    pixels = scene(3)
    image, grey = Image.fromarray(pixels[0]), pixels[0, :, :, 0]
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn it clockwise to show it"
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.quantize().save(tmp_path / "palette.png")
    image.convert("CMYK").save(tmp_path / "print.tif")
    image.save(tmp_path / "misnamed.jpg", format="PNG")
    image.save(tmp_path / "still.gif")
    for path in tmp_path.iterdir():
        assert np.array_equal(read(path), pixels), path
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert np.array_equal(read(tmp_path / "deep.png")[0], np.dstack([grey] * 3))
    Image.new("RGBA", (8, 8)).save(tmp_path / "clear.png")
    assert (read(tmp_path / "clear.png") == 255).all()


def test_videos_are_decoded_cut_and_scaled(tmp_path, monkeypatch):
    write_video(tmp_path / "lossless.mkv", scene(4, 6), "ffv1", "bgr0")
    shutil.copy(tmp_path / "lossless.mkv", tmp_path / "take:1.mkv")
    monkeypatch.chdir(tmp_path)
    assert np.array_equal(read("take:1.mkv"), scene(4, 6))
    assert read_media("lossless.mkv", (2, 24), 5)[0].shape == (5, 3, 24, 40)
    assert read_media("lossless.mkv", (96, 256), 9)[0].shape == (6, 3, 96, 160)


def test_a_videos_tags_need_not_be_utf_8(tmp_path):
    write_video(path := tmp_path / "old.mkv", scene(4, 6), "ffv1", "bgr0")
    content = path.read_bytes()
    assert b"Lavf" in content  # The encoder's name.
    path.write_bytes(content.replace(b"Lavf", "Läuf".encode("latin-1")))
    assert np.array_equal(read(path), scene(4, 6))


@pytest.mark.parametrize("name", ["bad.png", "bad.mp4"])
@pytest.mark.parametrize("keep", [0, 10, 150])
def test_a_damaged_file_is_named(folder, tmp_path, name, keep):
    whole = folder / "one.png" if name.endswith("png") else folder / "clips [ü]" / "drift.MP4"
    (tmp_path / name).write_bytes(whole.read_bytes()[:keep])
    with pytest.raises(InputError, match=f"Could not read .*{name}"):
        read(tmp_path)


def test_a_playlist_under_a_videos_name_is_not_followed(tmp_path):
    write_video(tmp_path / "other.avi", scene(0, 4))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(InputError, match="list.mp4"):
        read(tmp_path / "list.mp4")


def test_limits(folder, tmp_path, monkeypatch):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    Image.new("1", (60000, 1)).save(tmp_path / "thin.png")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="pixels are more than"):
            read_media(path, (64, 256), 1)
    monkeypatch.setattr(media, "MAX_BYTES", 50_000)
    with pytest.raises(InputError, match="Lower data.size"):
        read(folder)


def test_without_data_it_says_what_to_give(tmp_path):
    for path in (None, tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match="folder of your own .* data.path="):
            read(path)


@pytest.mark.parametrize("key", ["crop=15", "crop=200", "frames=1", "held_out=0.9", "noise=loud"])
def test_bad_settings(folder, key):
    with pytest.raises(InputError, match=f"data.{key.partition('=')[0]}"):
        build(folder, "null", f"data.{key}")


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),  # a phone held upright
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
        ((0, 1, 1, 0), lambda frames: frames.swapaxes(1, 2)),
    ],
)
def test_a_phones_video_is_upright(tmp_path, matrix, shown):
    def packed(a, b, c, d):
        return (np.array([a, b, 0, c, d, 0, 0, 0, 2**14]) << 16).astype(">i4").tobytes()

    write_video(tmp_path / "plain.mp4", scene(0, 3))
    movie, track_header, track = (tmp_path / "plain.mp4").read_bytes().partition(b"tkhd")
    turned = track.replace(packed(1, 0, 0, 1), packed(*matrix), 1)
    (tmp_path / "phone.mp4").write_bytes(movie + track_header + turned)
    np.testing.assert_array_equal(read(tmp_path / "phone.mp4"), shown(read(tmp_path / "plain.mp4")))
