"""`from_sources` serves each clip's sound, in step with its pixels."""

import pytest
from PIL import Image

from dataset import TrainingLoader
from latentprep.core.errors import UsageError
from tests.support.commands import write_lists
from tests.support.known_sound import clicks, flashes, onsets, write_events

RATES = {"ltx-2": 16000, "minimax-h3": 32000}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The clicks are on the left alone."""
    root = tmp_path_factory.mktemp("sources")
    write_events(
        root / "a.mp4", video=flashes(30), sound=clicks(44100, begins=0.2, channels="{}|0")
    )
    write_lists(root, {"a.mp4": "clicks"})
    return root


def batches(root, family="ltx-2", length=17, **options):
    sizes = {"height_buckets": [32], "width_buckets": [32], "frame_buckets": [1, length]}
    options = {"clip_mode": "chunk", "batch_size": 1, "num_workers": 0} | sizes | options
    return list(TrainingLoader.from_sources(root, family=family, **options).one_epoch())


def count_clicks_in_step(batch, rate):
    flash_times = onsets(batch["pixels"][0].mean((0, 2, 3)).numpy(), 24)
    left_T, right_T = batch["audio"][0].numpy()[:: -1 if batch["metadata"][0]["flipped"] else 1]
    assert onsets(left_T, rate) == pytest.approx(flash_times, abs=1 / 24)
    assert (len(left_T), len(onsets(right_T, rate))) == (
        round(batch["pixels"].shape[2] / 24 * rate),
        0,
    )
    assert batch["has_audio"].tolist() == [True]
    return len(flash_times)


@pytest.mark.parametrize(("family", "length", "flip"), [("ltx-2", 17, 0), ("minimax-h3", 39, 1)])
def test_chunks_keep_each_click_with_its_flash(root, family, length, flip):
    served = batches(root, family, length, random_flip=flip)

    assert {batch["metadata"][0]["flipped"] for batch in served} == {bool(flip)}
    assert sum(count_clicks_in_step(batch, RATES[family]) for batch in served) == 3


@pytest.mark.parametrize(("cells", "unit"), [("1.51,3.7", "seconds"), ("46,111", "frames")])
def test_so_do_the_chunks_of_a_time_range(root, tmp_path, cells, unit):
    (tmp_path / "ranges.csv").write_text(f"video,caption,from,to\na.mp4,late,{cells}\n")
    columns = {"start_column": "from", "end_column": "to", "time_unit": unit}

    served = batches(root, dataset_file=tmp_path / "ranges.csv", **columns)

    assert [count_clicks_in_step(batch, 16000) for batch in served].count(1) == 2


def test_a_still_has_silence(tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    write_lists(tmp_path, {"a.png": "black"})

    (batch,) = batches(tmp_path)

    assert (batch["audio"].shape, batch["audio"].any()) == ((1, 2, 667), False)
    assert batch["has_audio"].tolist() == [False]


def test_a_change_of_speed_needs_sound_off(root):
    with pytest.raises(UsageError, match="out of step"):
        batches(root, clip_mode="stride")

    for options in {"no_audio": True}, {"family": "ltx-video"}:
        (batch,) = batches(root, clip_mode="stride", **options)
        assert not {"audio", "has_audio"} & batch.keys()
