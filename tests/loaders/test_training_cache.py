"""What the loader makes of stored files, whole and damaged."""

import json
import re
import sys
import threading
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dataset import TrainingLoader, VideoDataset
from latentprep.core.errors import Rejected, RunError, UsageError
from latentprep.loaders.archive import load_saved
from latentprep.loaders.checksum import crc32, folded_crc32
from latentprep.loaders.training import manifest
from tests.support.commands import REPOSITORY, read_rows, relative_error, write_lists
from tests.support.handwritten_folders import (
    CLIP,
    DEVIATION,
    MEAN,
    STILL,
    ids,
    one_epoch,
    plain,
    take,
    write_cache,
    write_rows,
)
from tests.support.known_media import LOSSLESS, noise, write_video
from tests.support.tiny_checkpoints import (
    CAPTIONS,
    CASES,
    pipeline_of,
    save,
    stock_moments,
    stock_text,
)


@pytest.mark.parametrize("name", ["wan i2v", "hunyuanvideo", "flux"])
def test_batches_are_what_the_pipeline_gives_its_denoiser(prepare, tmp_path, monkeypatch, name):
    frames, root = CASES[name].frames, tmp_path / "data"
    media = {f"{n}.{'mkv' if frames > 1 else 'png'}": noise(n, frames, 32, 32) for n in range(2)}
    write_lists(root, dict(zip(media, CAPTIONS, strict=False)))
    for file, pixels in media.items():
        write_video(root / file, pixels, LOSSLESS if frames > 1 else "", fps=16)
    buckets = f"--height_buckets 32 --width_buckets 32 --frame_buckets {frames} --target_fps 16"
    flags = "--save_image_latents --model_id", save(name, tmp_path / "model")
    run = prepare(root, *flags, buckets=buckets)
    monkeypatch.setattr(manifest, "_parse", None)  # real rows must take the quick way

    batch = next(TrainingLoader(run.folder, 2, latents="mean"))
    dropped = next(TrainingLoader(run.folder, 2, caption_dropout=1))

    def scaled(moments):
        return CASES[name].scale(pipeline_of(name).vae, moments.chunk(2)[0])

    for n, metadata in enumerate(batch["metadata"]):
        pixels, number = media[metadata["source"]], int(metadata["source"][0])
        first = scaled(stock_moments(name, pixels[:1], (frames - 1) * (name == "wan i2v")))
        assert relative_error(batch["latents"][n], scaled(stock_moments(name, pixels))) < 1e-4
        assert relative_error(batch["image_latents"][n], first) < 1e-4
        if name == "wan i2v":
            assert torch.equal(batch["image_embeds"][n], run.load(run.rows[number], "image_embed"))
            assert torch.equal(dropped["image_latents"], batch["image_latents"])
        for one, caption in ((batch, CAPTIONS[number]), (dropped, "")):
            text = stock_text(name, caption)
            embeds = text["embeds"] * text.get("mask", torch.ones(1))[:, None]
            assert relative_error(one["prompt_embeds"][n], embeds) < 1e-4
            assert ("prompt_attention_mask" in one) == ("mask" in text)
            if "mask" in text:
                assert torch.equal(one["prompt_attention_mask"][n], text["mask"])
            if "pooled" in text:
                assert relative_error(one["pooled_prompt_embeds"][n], text["pooled"]) < 1e-4


def test_variants_keep_each_tensor_with_its_caption_and_crop(prepare, tmp_path):
    root = tmp_path / "pets"
    root.mkdir()
    Image.fromarray(noise(0, 1, 32, 41)[0]).save(root / "a.png")
    (root / "a.txt").write_text("cat, b, c, d")
    (root / "global.yaml").write_text("flip_p: 0.25\nshuffle_tags: true\nmultiply: 200")
    flags = "--dataset_config", root, "--model_id", save("sdxl", tmp_path / "model")
    run = prepare(None, *flags, buckets="--height_buckets 32 --width_buckets 32")
    (row,) = run.rows
    captions = {one["prompt"]: one for one in (row, *row["variants"]["tag_orders"])}

    batch = next(TrainingLoader(run.folder, 200, latents="mean", dataset="pets"))

    assert len(captions) >= 4
    assert set(batch["prompts"]) == set(captions)
    assert sum(one["flipped"] for one in batch["metadata"]) == pytest.approx(50, abs=19)
    for n, (prompt, metadata) in enumerate(
        zip(batch["prompts"][:30], batch["metadata"], strict=False)
    ):
        moments = run.load(row["variants"]["mirrored"] if metadata["flipped"] else row)
        assert torch.allclose(
            batch["latents"][n], moments.chunk(2)[0] * run.info["latents"]["scale"]
        )
        assert metadata["crop_top_left"] == [0, 5 if metadata["flipped"] else 4]
        assert torch.equal(batch["prompt_embeds"][n], run.load(captions[prompt], "prompt_embed"))
        pooled = run.load(captions[prompt], "prompt_extras")["pooled"]
        assert torch.equal(batch["pooled_prompt_embeds"][n], pooled)
    fixed = next(TrainingLoader(run.folder, 8, evaluation=True))
    assert (set(fixed["prompts"]), fixed["metadata"][0]["flipped"]) == ({"cat, b, c, d"}, False)


def test_latents_are_sampled_afresh_and_then_scaled(tmp_path):
    loader = TrainingLoader(write_cache(tmp_path / "r", [(9, 256, 256)]))

    first, second = (next(loader)["latents"][0].flatten(1) for _ in range(2))

    assert first.mean(1).tolist() == pytest.approx([(MEAN - 1) * 2, (MEAN + 1) * 4], abs=0.12)
    assert first.std(1).tolist() == pytest.approx([DEVIATION * 2, DEVIATION * 4], rel=0.05)
    assert abs(np.corrcoef(first[0], second[0])[0, 1]) < 0.06


def test_cogvideox_1_5_divides_its_first_frame_by_the_scale(tmp_path):
    root = write_cache(tmp_path / "r", [STILL], shift=0.0, scale=0.5, invert_scale_latents=True)
    (row,) = read_rows(root / "data.jsonl")
    write_rows(root, [row | {"image_latent": row["video_latent"]}])

    batch = next(TrainingLoader(root, latents="mean"))

    assert (batch["latents"].unique().item(), batch["image_latents"].unique().item()) == (1.5, 6)


def flip_a_value(path):
    data = bytearray(path.read_bytes())
    data[data.index(np.float32(MEAN).tobytes())] ^= 1
    path.write_bytes(data)
    assert torch.load(path, weights_only=True).shape  # which notices nothing


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "one bit": flip_a_value,
    "another shape": lambda path: torch.save(torch.ones(4, 1, 2, 2), path),
    "no tensor": lambda path: torch.save([1], path),
}


@pytest.mark.parametrize(
    ("damage", "num_workers"), [*((name, 0) for name in DAMAGE), ("missing", 1), ("one bit", 1)]
)
def test_a_bad_file_raises_by_name_and_costs_no_batch(tmp_path, damage, num_workers):
    root = write_cache(tmp_path / "r", [CLIP] * 3)
    expected, path = plain(one_epoch(TrainingLoader(root))), root / "ab/9x16x16.pt"
    whole = path.read_bytes()
    DAMAGE[damage](path)
    loader = TrainingLoader(root, num_workers=num_workers)

    with pytest.raises((FileNotFoundError, Rejected), match=re.escape(str(path))):
        next(loader)

    path.write_bytes(whole)
    assert plain(one_epoch(loader)) == expected


def test_a_file_that_cannot_be_opened_is_not_called_damaged(tmp_path):
    with pytest.raises(Rejected, match=r"cannot be read .*Check its permissions"):
        load_saved(tmp_path)


@pytest.mark.parametrize("num_workers", [0, 3])
def test_reused_memory_never_changes_what_the_trainer_still_holds(tmp_path, num_workers):
    root = write_cache(tmp_path / "r", [STILL] * 12, shift=0.0, scale=1.0)
    shapes = {"video_latent": (4, 1, 2, 2), "image_latent": (4, 1, 2, 2)}
    shapes |= {"prompt_embed": (4, 2), "image_embed": (3, 2)}
    rows = read_rows(root / "data.jsonl")
    for number, row in enumerate(rows):
        for kind, (field, shape) in enumerate(shapes.items()):
            row[field] = f"{field}{number}.pt"
            torch.save(torch.full(shape, 100.0 * kind + number), root / row[field])
    write_rows(root, rows)
    loader, kept = TrainingLoader(root, 3, latents="mean", num_workers=num_workers), []

    for step in range(40):
        batch = next(loader)
        for kind, key in enumerate(("latents", "image_latents", "prompt_embeds", "image_embeds")):
            if (step + kind) % 3 == 0:  # the others are let go, and their memory comes round
                values = [100 * kind + int(name[1:]) for name in ids([batch])]
                kept += zip(batch[key].numpy(), values, strict=True)

    assert all((view == value).all() for view, value in kept)


def test_workers_leave_the_trainers_threads_alone_and_stop_with_their_loader(tmp_path):
    before, count = set(threading.enumerate()), torch.get_num_threads()
    torch.set_num_threads(2)
    loader = TrainingLoader(write_cache(tmp_path / "r", [STILL]), num_workers=2)
    take(loader, 4)
    workers, during = set(threading.enumerate()) - before, torch.get_num_threads()
    torch.set_num_threads(count)

    del loader

    assert workers
    assert during == 2
    for worker in workers:
        worker.join(30)
        assert not worker.is_alive()


def test_no_changed_byte_gives_a_wrong_tensor(tmp_path):
    path, tensor = tmp_path / "a.pt", torch.arange(24.0).view(2, 3, 4).bfloat16()
    torch.save(tensor, path)
    whole, refused = path.read_bytes(), 0
    assert torch.equal(load_saved(path), tensor)
    for place in range(len(whole)):
        with path.open("r+b") as file:
            file.write(whole[:place] + bytes([whole[place] ^ 0x10]))
        try:
            assert torch.equal(load_saved(path), tensor)
        except Rejected:
            refused += 1
    assert refused > tensor.nbytes


def test_views_are_loaded_as_they_were_saved(tmp_path):
    grid = torch.arange(12).view(3, 4)
    for view in (grid, grid.T, grid[1:], grid[:0]) * 2:
        torch.save(view, tmp_path / "a.pt")
        assert torch.equal(load_saved(tmp_path / "a.pt"), view)


@pytest.mark.parametrize("length", [0, 366_555, 366_556, 91_639 + 8 * 49_961, 3_000_001])
def test_the_checksum_is_zlibs(length):
    data = np.random.default_rng(length).integers(0, 256, length, np.uint8)

    assert crc32(data) == folded_crc32(data) == zlib.crc32(data.tobytes())


def test_a_fanned_out_folder_reads_like_a_flat_one(root, prepare, tmp_path):
    folders = prepare(root).folder, prepare(root, "--fan_out", out=tmp_path / "fanned").folder

    flat, fanned = (plain(one_epoch(TrainingLoader(folder))) for folder in folders)
    assert fanned == flat
    flat, fanned = (plain([VideoDataset(folder, load_tensors=True)[2]]) for folder in folders)
    assert fanned == flat


def test_the_datasets_notice_damage_too(tmp_path):
    write_lists(tmp_path, {"videos/a.mp4": "a"})
    (tmp_path / "video_latents").mkdir()
    torch.save(torch.full((4, 1, 2, 2), MEAN), tmp_path / "video_latents/a.pt")
    flip_a_value(tmp_path / "video_latents/a.pt")

    with pytest.raises(Rejected, match=r"a\.pt: cannot be loaded .*checksum"):
        VideoDataset(tmp_path, load_tensors=True)[0]


@pytest.mark.parametrize("style", [{}, {"sort_keys": True}, {"separators": (",", ":")}])
def test_rows_are_read_in_any_json_style_and_whatever_their_captions(tmp_path, caplog, style):
    root = write_cache(tmp_path / "r", [(STILL, {"repeats": 2}), CLIP, STILL])
    rows = read_rows(root / "data.jsonl")
    lookalike = json.dumps(rows[1] | {"training": {"repeats": 9}})
    names = ["é", "é", "other"]
    edits = ({"dataset": name, "source": lookalike, "prompt": lookalike} for name in names)
    write_rows(root, (row | edit for row, edit in zip(rows, edits, strict=True)), **style)

    assert sorted(ids(one_epoch(TrainingLoader(root, dataset="é")))) == ["r0", "r0", "r1"]
    assert not caplog.text
    assert len(TrainingLoader(root)) == 4
    assert "serving all of 'other', 'é'" in caplog.text


PIECES = ['"', "\\", ", ", "}\n", '"dataset": ', ', "prompt": ', ', "origin": ', '"training": {}']
PIECES += ['"video_latent": "', '"metadata": {"num_frames": 5, "height": 5, "width": 5}']
HOSTILE = st.lists(st.sampled_from(PIECES), min_size=1).map("".join)


@given(st.lists(HOSTILE, min_size=4, max_size=4))
def test_no_text_in_a_row_misleads_the_quick_scan(texts):
    source, dataset, prompt, batch_id = texts
    row = {"source": source, "dataset": dataset, "prompt": prompt, "video_latent": source}
    row["metadata"] = {"num_frames": 9, "height": 16, "width": 32}
    row["variants"] = {"tag_orders": [{"prompt": prompt}], "mirrored": {"video_latent": source}}
    row |= {"training": {"batch_id": batch_id, "repeats": 3}, "origin": {"path": source}}

    name, (bucket, numbers) = manifest._skim(json.dumps(row).encode() + b"\n")

    assert (name, bucket, numbers[0]) == (dataset, ((9, 16, 32), None, batch_id), 3)


def test_a_manifest_may_be_replaced_during_training_but_not_edited(tmp_path):
    root, other = (write_cache(tmp_path / name, [STILL]) for name in "rs")
    replaced, edited = TrainingLoader(root), TrainingLoader(other)

    (other / "data.jsonl").replace(root / "data.jsonl")
    write_rows(root, [])

    assert ids([next(replaced)]) == ["r0"]
    if sys.platform == "win32":  # where the loader reads a copy
        assert ids([next(edited)]) == ["s0"]
        return
    with pytest.raises(RunError, match="edited while in use"):
        next(edited)


def test_unusable_folders_are_refused(tmp_path, root, prepare):
    first = write_cache(tmp_path / "a", [STILL])
    with pytest.raises(UsageError, match=r"b: differs from .*a in its VAE"):
        TrainingLoader([first, write_cache(tmp_path / "b", [STILL], identity="another")])
    with pytest.raises(UsageError, match="a: is given 2 times"):
        TrainingLoader([first, first / "ab/.."])
    with pytest.raises(UsageError, match="has no latents"):
        TrainingLoader(prepare(root, tensors=False).folder)
    with pytest.raises(UsageError, match=r"has no dataset_info\.json"):
        TrainingLoader(root)
    with pytest.raises(RunError, match=r"line 2 .*repeats is -1"):
        TrainingLoader(write_cache(tmp_path / "c", [STILL, (STILL, {"repeats": -1})]))
    (first / "data.jsonl").write_text((first / "data.jsonl").read_text()[:-9])
    with pytest.raises(RunError, match=r"data\.jsonl: line 1"):
        TrainingLoader(first)


def test_the_manuals_ten_lines_read_what_the_loader_reads(tmp_path):
    root = write_cache(tmp_path / "r", [CLIP])
    code = (REPOSITORY / "docs/training.md").read_text().split("```python\n")[-1].split("```")[0]
    names = {}

    exec(code.replace("demo/out", root.as_posix()), names)

    batch = next(TrainingLoader(root, latents="mean"))
    assert len([line for line in code.splitlines() if line]) <= 10
    assert torch.equal(names["text"], batch["prompt_embeds"][0])
    assert 0 < (names["latent"] - batch["latents"][0]).abs().max() < 6 * DEVIATION * 4
