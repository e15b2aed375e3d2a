"""Masks, control, references and last frames, from the command to a batch."""

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image

from dataset import TrainingLoader
from tests.support import stock_diffusers
from tests.support.commands import relative_error, tool, write_lists
from tests.support.known_media import LOSSLESS, noise, write_holed_video, write_video
from tests.support.tiny_checkpoints import CASES, pipeline_of, save

PARTNERS = "--mask_dir masks --control_dir control --reference_dir references"
REFERENCES = {"0_0": noise(20, 1), "0_1": noise(21, 1, 48, 32), "1": noise(22, 1)}
REFERENCES["2"] = noise(23, 1)


def write_picture(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def left_part(width):
    return np.broadcast_to(255 * (np.arange(48) < width).astype(np.uint8), (32, 48)).copy()


@pytest.fixture
def paired(root):
    """Clip 0 has a mask that grows by 4 columns a frame, clip 1 a still one, and clip 2 none."""
    growing = np.stack([left_part(4 * frame) for frame in range(9)])
    write_video(root / "masks/0.mkv", growing[..., None].repeat(3, 3), LOSSLESS)
    write_picture(root / "masks/1.png", left_part(12))
    for number in range(3):
        write_video(root / f"control/{number}.mkv", noise(10 + number), LOSSLESS)
    for stem, pixels in REFERENCES.items():
        write_picture(root / f"references/{stem}.png", pixels[0])
    return root


def batches_of(folder, **options):
    loader = TrainingLoader(folder, batch_size=1, **options)
    return {batch["metadata"][0]["source"]: batch for batch in loader.one_epoch()}


def scaled_mean(checkpoint, pixels):
    return 0.7 * stock_diffusers.moments(checkpoint, pixels).chunk(2)[0]


def test_each_reaches_the_batch_and_every_tool(paired, prepare, checkpoint, capsys, tmp_path):
    assert "3 to encode" in prepare(paired, PARTNERS, "--dry_run").log

    run = prepare(paired, PARTNERS)

    assert (run.status, run.info["format_version"]) == (0, 2), run.log
    first, second, third = (batches_of(run.folder)[f"{number}.mkv"] for number in range(3))
    # The latents hold frames 0, 1 to 4 and 5 to 8, in cells of 8 columns.
    columns = [[0] * 6, [7 / 8, 3 / 8, 0, 0, 0, 0], [1, 1, 7 / 8, 3 / 8, 0, 0]]
    assert torch.allclose(first["loss_mask"], torch.tensor(columns)[:, None].expand(1, 1, 3, 4, 6))
    assert second["loss_mask"].tolist() == [[[[[1, 0.5, 0, 0, 0, 0]] * 4] * 3]]
    assert torch.equal(third["loss_mask"], torch.ones(1, 1, 3, 4, 6))
    for number, batch in enumerate((first, second, third)):
        expected = scaled_mean(checkpoint, noise(10 + number))
        assert relative_error(batch["control_latents"][0], expected) < 1e-4
    for ours, stem in zip(first["reference_latents"], ("0_0", "0_1"), strict=True):
        assert relative_error(ours[0], scaled_mean(checkpoint, REFERENCES[stem])) < 1e-4

    pairs = TrainingLoader(run.folder, batch_size=2).one_epoch()
    sources = sorted(sorted({row["source"] for row in batch["metadata"]}) for batch in pairs)
    assert sources == [["0.mkv"], ["1.mkv", "2.mkv"]]

    assert tool(capsys, "verify", run.folder, "--reencode 3 --device cpu")[0] == 0
    assert tool(capsys, "export", run.folder, "--format webdataset --to", tmp_path / "tars")[0] == 0
    buckets = sorted(path.parent.name for path in (tmp_path / "tars").rglob("*.tar"))
    assert buckets == ["48x32x9_48x32x1", "48x32x9_48x32x1_32x48x1"]

    assert tool(capsys, "report", run.folder)[0] == 0
    page = BeautifulSoup((run.folder / "report/index.html").read_text("utf-8"), "html.parser")
    cards = {card.h3.text: card for card in page.select("#gallery .card")}
    assert [len(cards[f"{number}.mkv"].select("figure")) for number in range(3)] == [6, 5, 4]
    poster = cards["1.mkv"].select("video")[1]["data-poster"]
    green_HW = np.asarray(Image.open(run.folder / "report" / poster))[..., 1]
    assert green_HW[:, :12].mean() > 110 > 70 > green_HW[:, 12:].mean()

    (run.folder / run.rows[0]["reference_latent_1"]).unlink()
    assert tool(capsys, "verify", run.folder)[0] == 1


def test_an_edit_redoes_only_what_was_made_from_it(paired, prepare, work):
    def files(run):
        fields = "video_latent", "loss_mask", "control_latent", "reference_latent_0"
        return {(row["source"], f): run.load(row, f).tolist() for row in run.rows for f in fields}

    prepare(paired)
    work.clear()
    before = files(prepare(paired, PARTNERS))
    assert (work["latents"], work["captions"]) == (7, 0)
    write_picture(paired / "masks/1.png", left_part(24))
    work.clear()

    text_only = prepare(paired, PARTNERS, "--allow_shrink", name="encode-text").rejected
    after = files(prepare(paired, PARTNERS))

    assert text_only == {"1.mkv": "not_encoded"}
    assert [name for name in before if before[name] != after[name]] == [("1.mkv", "loss_mask")]
    assert work["models"] == 0


def test_a_bad_partner_is_named_and_costs_one_sample(paired, prepare):
    write_picture(paired / "masks/1.png", np.zeros((48, 48), np.uint8))
    write_video(paired / "2.mkv", noise(2, 17), LOSSLESS)
    (paired / "control/2.mkv").unlink()
    write_holed_video(paired / "control/2.mp4")

    run = prepare(paired, PARTNERS)

    assert run.rejected == {"1.mkv": "mismatched", "2.mkv": "damaged"}
    assert "1.mkv: its mask masks/1.png: is 48x48" in run.log
    assert "2.mkv: its control control/2.mp4: is damaged" in run.log
    write_video(paired / "control/2.mp4", noise(12, 17))
    assert prepare(paired, PARTNERS).rejected == {"1.mkv": "mismatched"}


def test_text_alone_keeps_each_caption_with_its_own_control(root, prepare):
    for name in "ab":
        write_video(root / f"{name}.mkv", noise(ord(name)), LOSSLESS)
    table = root / "table.csv"
    flags = "--control_column from --dataset_file", table
    table.write_text("video,caption,from\n0.mkv,day,a.mkv\n0.mkv,night,b.mkv\n")
    prepare(root, *flags)
    table.write_text("video,caption,from\n0.mkv,dusk,b.mkv\n0.mkv,dawn,a.mkv\n")

    rows = prepare(root, *flags, name="encode-text").rows

    pairs = [(row["prompt"], row["partners"][0]["source"]) for row in rows]
    assert pairs == [("dusk", "b.mkv"), ("dawn", "a.mkv")]


def test_partners_are_mirrored_with_their_target(tmp_path, prepare, checkpoint, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target, control = noise(1, 1), noise(2, 1)
    write_picture(tmp_path / "d/a.png", np.dstack([target[0], left_part(8)]))
    write_picture(tmp_path / "c/a.png", control[0])
    (tmp_path / "d/a.txt").write_text("a fox")
    (tmp_path / "d/global.yaml").write_text("flip_p: 1")

    flags = "--layout everydream --alpha_mask --control_dir c --reference_dir c"
    run = prepare("d", flags, buckets="--height_buckets 32 --width_buckets 48 --frame_buckets 1")

    (batch,) = batches_of(run.folder).values()
    expected = scaled_mean(checkpoint, control[:, :, ::-1])
    assert batch["loss_mask"][0, 0, 0, 0].tolist() == [0, 0, 0, 0, 0, 1]
    assert relative_error(batch["control_latents"][0], expected) < 1e-4
    assert relative_error(batch["reference_latents"][0][0], expected) < 1e-4
    assert run.load(run.rows[0], "loss_mask")[0, 0, 0].tolist() == [1, 0, 0, 0, 0, 0]


def test_the_last_frame_is_as_wans_pipeline_takes_it(tmp_path, prepare):
    pixels, pipeline = noise(0, 9, 64, 96), pipeline_of("wan i2v")
    write_video(tmp_path / "data/0.mkv", pixels, LOSSLESS, fps=16)
    write_lists(tmp_path / "data", {"0.mkv": "a fox"})
    flags = "--save_last_frame_latents --save_image_latents --model_id"
    buckets = "--height_buckets 64 --width_buckets 96 --frame_buckets 9"

    run = prepare(tmp_path / "data", flags, save("wan i2v", tmp_path / "model"), buckets=buckets)

    first, last = (torch.tensor(pixels[n]).permute(2, 0, 1)[None] / 127.5 - 1 for n in (0, -1))
    shape = 1, 16, 64, 96, CASES["wan i2v"].frames, torch.float32, "cpu"
    with torch.no_grad():
        _, both = pipeline.prepare_latents(first, *shape, last_image=last)
        _, alone = pipeline.prepare_latents(first, *shape)
        features = pipeline.encode_image([Image.fromarray(pixels[n]) for n in (0, -1)], "cpu")
    (batch,) = batches_of(run.folder).values()
    assert relative_error(batch["last_frame_latents"], both[:, 4:]) < 1e-4
    assert relative_error(batch["image_latents"], alone[:, 4:]) < 1e-4
    assert relative_error(batch["end_frame_embeds"][0], features) < 1e-4


def test_the_loader_of_sources_crops_and_flips_them_alike(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grey_HW = noise(0, 1, 64, 128)[0, ..., 0].repeat(2, 0).repeat(2, 1)
    for folder in "dcm":
        write_picture(tmp_path / folder / "a.png", grey_HW)
    (tmp_path / "d/a.txt").write_text("a fox")
    partners = {"mask_dir": "m", "control_dir": "c", "reference_dir": "c"}
    options = {"resolutions": [64], "crop_jitter": 0.2, "random_flip": 1, "batch_size": 1}

    loader = TrainingLoader.from_sources("d", family="sd15", **partners, **options)

    (batch,) = loader.one_epoch()
    assert torch.equal(batch["control_pixels"], batch["pixels"])
    assert [list(one.shape[:3]) for one in batch["reference_pixels"]] == [[1, 3, 1]]
    pair = torch.stack([batch["mask_pixels"].flatten(), batch["pixels"][:, 0].flatten()])
    assert pair.corrcoef()[0, 1] > 0.95  # its filter is softer
