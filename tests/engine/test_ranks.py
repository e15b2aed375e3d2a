"""The main job on several ranks: under torchrun, and forked, which spares the imports."""

import shutil

import pytest
from transformers import T5EncoderModel

from tests.support import stock_diffusers
from tests.support.commands import launch, relative_error, write_dataset, write_lists
from tests.support.forked_ranks import start
from tests.support.known_media import noise


@pytest.fixture(scope="module")
def flan_checkpoint(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("flan") / "model")
    T5EncoderModel.from_pretrained("google/flan-t5-small").save_pretrained(folder / "text_encoder")
    return folder


def fork(ranks, root, out, *flags):
    return start(root, out, "--dataloader_num_workers 1", *flags, ranks=ranks).finish()


@pytest.mark.parametrize(
    ("how", "ranks", "batch_size"), [(fork, 1, 4), (fork, 3, 1), (launch, 3, 4)]
)
def test_tensors_equal_stock_diffusers(tmp_path, flan_checkpoint, prepare, how, ranks, batch_size):
    root = write_dataset(tmp_path / "data", 18)
    (root / "5.mkv").write_bytes(b"not a video")
    model = ["--save_latents_and_embeddings --model_id", flan_checkpoint]

    run = how(ranks, root, tmp_path / "ranks", *model, f"--batch_size {batch_size}")

    assert (run.status, run.rejected) == (0, {"5.mkv": "not_media"}), run.log
    assert run.log.count("17 encoded, 0 reused, 1 rejected") == run.log.count("clips: 17/17") == 1
    for number, row in zip([*range(5), *range(6, 18)], run.rows, strict=True):
        embedding = stock_diffusers.embedding(flan_checkpoint, f"clip number {number}")
        assert relative_error(run.load(row, "prompt_embed"), embedding) < 1e-4
        assert (
            relative_error(run.load(row), stock_diffusers.moments(flan_checkpoint, noise(number)))
            < 1e-4
        )
    assert "17 reused" in prepare(root, *model, out=run.folder).log


def test_more_ranks_than_clips(root, tmp_path):
    write_lists(root, {"0.mkv": "alone"})

    run = fork(3, root, tmp_path / "out")

    assert (run.status, len(run.rows)) == (0, 1), run.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--frame_buckets 50", "Use 49 or 52"), ("--dataset_file no.csv", "no.csv")],
)
def test_a_mistake_is_reported_once(root, tmp_path, flags, message):
    run = fork(2, root, tmp_path / "out", flags)

    assert run.status == 2
    assert run.log.count(message) == 1


def test_a_failing_writer_stops_every_rank(tmp_path):
    root = write_dataset(tmp_path / "data", 8)
    (tmp_path / "out/tmp").mkdir(parents=True)
    for rank in "01":
        (tmp_path / "out/tmp" / rank).write_text("a file in the way of the rank's folder")

    run = fork(2, root, tmp_path / "out")

    assert run.status == 1
    assert run.log.count("Finished work is kept") == 1
    assert not (run.folder / "data.jsonl").exists()
