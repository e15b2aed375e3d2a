"""latentprep verify."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import read_rows, snapshot, tool, write_lists
from tests.support.known_media import noise


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def forge(run, name, change):
    """Store a wrong tensor under a right checksum, as a bug in an encoder would."""
    path, index = run.folder / name, run.folder / "index/files.jsonl"
    tensor = torch.load(path, weights_only=True)
    path.unlink()  # it may be a hard link
    torch.save(change(tensor), path)
    facts = {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    write_rows(index, [r | facts if r["path"] == name else r for r in read_rows(index)])


def test_a_sound_folder_passes_untouched(root, prepare, capsys):
    out = prepare(root, "--save_image_latents --dtype bf16").folder
    before = snapshot(out)

    status, log = tool(capsys, "verify", out, "--repair --reencode 2")

    assert (status, snapshot(out)) == (0, before), log
    assert "Checked 3 rows and 22 files: 0 bad" in log
    assert "Encoded 2 samples again" in log


def test_each_bad_file_is_named_and_only_those_are_redone(root, prepare, capsys, work):
    run = prepare(root)
    before, (first, second, third) = snapshot(run.folder), run.rows
    bad = [
        first["video_latent"],
        second["prompt_embed"],
        second["video"],
        f"prompts/{third['id']}.txt",
    ]
    bad = [run.folder / name for name in bad]
    flip_a_bit(bad[0])
    bad[1].write_bytes(b"cut")
    bad[2].unlink()
    flip_a_bit(bad[3])

    status, log = tool(capsys, "verify", run.folder)
    assert (status, len(run.rows)) == (1, 3)
    assert {line.partition(": ")[0] for line in log.splitlines()[:-2]} == set(map(str, bad))

    assert tool(capsys, "verify", run.folder, "--repair")[0] == 1
    assert (run.rows, tool(capsys, "verify", run.folder)[0]) == ([third], 1)
    assert (run.folder / "index/damaged" / second["prompt_embed"]).read_bytes() == b"cut"
    work.clear()
    assert snapshot(prepare(root).folder) == before
    assert (work["latents"], work["captions"]) == (1, 1)
    assert tool(capsys, "verify", run.folder)[0] == 0


def test_damage_does_not_come_back_through_an_unlisted_link(root, prepare, capsys):
    prepare(root)
    write_lists(root, {"0.mkv": "edited"})
    run = prepare(root)
    flip_a_bit(run.folder / run.rows[0]["video_latent"])

    tool(capsys, "verify", run.folder, "--repair")

    assert (prepare(root).status, tool(capsys, "verify", run.folder)[0]) == (0, 0)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        (
            "video_latent",
            lambda t: t[:, 1:].clone(),
            "[32, 2, 4, 6], and its row needs [32, 3, 4, 6]",
        ),
        ("prompt_embed", lambda t: t[1:].clone(), "needs [226, 16]"),
        ("video_latent", lambda t: t.half(), "is float16"),
        ("prompt_embed", lambda t: t / 0, "NaN or an infinity"),
        ("prompt_embed", lambda t: [t], "something else than its tensors"),
    ],
)
def test_a_wrong_tensor_under_a_right_checksum(root, prepare, capsys, field, change, message):
    run = prepare(root)
    forge(run, run.rows[1][field], change)

    status, log = tool(capsys, "verify", run.folder)

    assert status == 1
    assert message in log.splitlines()[0]


def test_reencode_finds_what_no_checksum_can(root, prepare, capsys):
    run = prepare(root, "--width_buckets 32 --video_reshape_mode random --random_flip 0.5")
    forge(run, run.rows[2]["video_latent"], lambda t: t * 1.001)
    assert tool(capsys, "verify", run.folder)[0] == 0

    status, log = tool(capsys, "verify", run.folder, "--reencode 9")

    assert status == 1
    assert f"{run.folder / run.rows[2]['video_latent']}: is 0.001 off" in log
    assert ": 1 bad" in log
    shutil.rmtree(root)
    assert (
        "no sample could be encoded again" in tool(capsys, "verify", run.folder, "--reencode 1")[1]
    )


def test_reencode_covers_masks_keyframes_and_mirrored_files(tmp_path, prepare, capsys):
    (root := tmp_path / "data").mkdir()
    pixels_HWC = np.dstack([noise(0, 1)[0], noise(1, 1)[0, ..., 0]])
    Image.fromarray(pixels_HWC).save(root / "a.png")
    (root / "global.yaml").write_text("flip_p: 0.5")
    flags = "--layout everydream --alpha_mask --save_last_frame_latents"
    run = prepare(root, flags, buckets="--height_buckets 32 --width_buckets 48 --frame_buckets 1")
    assert tool(capsys, "verify", run.folder, "--reencode 1")[0] == 0
    (row,) = run.rows
    paths = row["loss_mask"], row["variants"]["mirrored"]["last_frame_latent"]
    for path in paths:
        forge(run, path, lambda tensor: tensor.flip(-1))

    status, log = tool(capsys, "verify", run.folder, "--reencode 1")

    assert (status, [f"{run.folder / path}: is" in log for path in paths]) == (1, [True, True])


@pytest.mark.parametrize("name", ["data.jsonl", "prompts.txt", "videos.txt"])
def test_an_edited_list(root, prepare, capsys, name):
    path = prepare(root, tensors=False).folder / name
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))

    status, log = tool(capsys, "verify", path.parent)

    assert (status, log.splitlines()[0]) == (1, f"{path}: is not as it was written.")


def test_without_checksums_nothing_is_set_aside(root, prepare, capsys):
    out = prepare(root, tensors=False).folder
    before = snapshot(out)
    (out / "index/files.jsonl").unlink()

    assert (tool(capsys, "verify", out, "--repair")[0], snapshot(out)) == (1, before)


@pytest.mark.parametrize("command", ["verify {} --repair", "merge {} --output_dir {}-merged"])
def test_a_newer_format_is_refused_untouched(root, prepare, capsys, command):
    run = prepare(root, tensors=False)
    (run.folder / "dataset_info.json").write_text(json.dumps(run.info | {"format_version": 3}))
    before = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}

    status, log = tool(capsys, command.replace("{}", str(run.folder)))

    assert (status, prepare(root).status) == (2, 2)
    assert "has format version 3" in log
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == before
