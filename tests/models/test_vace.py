"""Wan VACE's batch holds what its pipeline hands the denoiser."""

import numpy as np
import pytest
from PIL import Image

from dataset import TrainingLoader
from tests.support.commands import relative_error, tool
from tests.support.known_media import LOSSLESS, noise, write_holed_video, write_video
from tests.support.tiny_editors import denoiser_arguments, editor, planned_reference

SIZE = "--height_buckets 32 --width_buckets 48 --frame_buckets 9"
TARGET, CONTROL = noise(0), noise(1)
MASK = noise(2)[..., :1].repeat(3, axis=3)  # soft, and different in each frame
REFERENCES = [Image.fromarray(noise(3, 1, 32, 24)[0]), Image.fromarray(noise(4, 1, 16, 48)[0])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    editor("vace").save_pretrained(folder := tmp_path_factory.mktemp("vace"))
    return folder


@pytest.fixture
def home(tmp_path):
    for folder, frames in {"data": TARGET, "control": CONTROL, "mask": MASK}.items():
        write_video(tmp_path / folder / "a.mkv", frames, LOSSLESS, fps=16)
    (tmp_path / "data/a.txt").write_text("a cat")
    (tmp_path / "reference").mkdir()
    for number, image in enumerate(REFERENCES):
        image.save(tmp_path / f"reference/a_{number}.png")
    return tmp_path


@pytest.fixture
def run_with(prepare, home, model):
    def run(roles, *flags):
        folders = [[f"--{role}_dir", home / role] for role in roles.split()]
        return prepare(home / "data", "--model_id", model, *folders, *flags, buckets=SIZE)

    return run


def as_input(frames_FHWC):
    return frames_FHWC.astype(np.float32)[None] / 255


@pytest.mark.parametrize("roles", ["control mask reference", "control", "mask", "reference"])
def test_a_batch_is_what_the_pipeline_gives_its_denoiser(run_with, work, capsys, roles):
    run = run_with(roles)
    assert (run.status, work["models"]) == (0, 2), run.log
    batch = next(TrainingLoader(run.folder))

    inputs = {"reference_images": REFERENCES} if "reference" in roles else {}
    if "mask" in roles:  # to fill in a video, the pipeline is given it with grey holes
        inputs |= {"mask": as_input(MASK), "video": as_input(np.where(MASK > 127, 127.5, TARGET))}
    if "control" in roles:
        inputs["video"] = as_input(CONTROL)
    expected = denoiser_arguments(
        "vace", prompt="a cat", height=32, width=48, num_frames=9, **inputs
    )
    for part in (slice(16), slice(16, 32), slice(32, None)):
        ours, theirs = (one["control_hidden_states"][:, part] for one in (batch, expected))
        assert relative_error(ours, theirs) < 1e-4
    assert relative_error(batch["prompt_embeds"], expected["encoder_hidden_states"]) < 1e-4
    stored = run.load(run.rows[0], "control_mask")
    assert str(stored.dtype) == f"torch.{run.info['encoders']['control_mask']['dtype']}"
    assert tool(capsys, "verify", run.folder, "--reencode 1")[0] == 0


def test_samples_without_a_mask_share_their_empty_part_and_a_new_mask_redoes_two_latents(
    run_with, home, work
):
    for name in "bc":
        for seed, folder in enumerate(("data", "control"), 10 * ord(name)):
            write_video(home / folder / f"{name}.mkv", noise(seed), LOSSLESS, fps=16)
        (home / f"data/{name}.txt").write_text("a cat")
    assert len(run_with("control mask").rows) == 3
    assert work["latents"] == 3 + 3 + 2  # the targets, the parts under white, and those under black

    write_video(home / "mask/a.mkv", 255 - MASK, LOSSLESS, fps=16)
    work.clear()
    assert (run_with("control mask").status, work["latents"]) == (0, 2)


@pytest.mark.parametrize("size", [(131, 90), (21, 50)])
def test_a_scaled_reference_is_the_pipelines_canvas_to_the_nearest_level(tmp_path, size):
    (image := Image.fromarray(noise(5, 1, *size)[0])).save(file := tmp_path / "a.png")

    _, _, ((canvas_CHW,),) = editor("vace").preprocess_conditions(None, None, [image], 1, 32, 48, 9)
    expected = canvas_CHW.movedim(0, 2) * 127.5 + 127.5
    assert (planned_reference("wan-vace", file, (32, 48)) - expected).abs().max() < 0.501


def test_a_damaged_mask_costs_only_its_own_row_of_a_shared_video(tmp_path, prepare, model):
    root = tmp_path / "data"
    write_video(root / "a.mkv", noise(0, 17), LOSSLESS)
    write_holed_video(root / "bad.mp4")
    Image.fromarray(MASK[0]).save(root / "good.png")
    (root / "rows.csv").write_text("video,caption,mask\na.mkv,one,bad.mp4\na.mkv,two,good.png\n")
    flags = "--dataset_file rows.csv --mask_column mask --frame_buckets 17 --target_fps 24"

    run = prepare(root, flags, "--model_id", model, buckets=SIZE)

    assert ([row["prompt"] for row in run.rows], run.rejected) == (["two"], {"a.mkv": "damaged"})
