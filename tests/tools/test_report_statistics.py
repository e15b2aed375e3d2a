"""The statistics of a row, on clips whose faults are known."""

import json

import numpy as np
import pytest

from latentprep.media.statistics import measure
from tests.support.known_media import cards, noise, play, write_video


def through_h264(frames, tmp_path):
    path = write_video(tmp_path / "clip.mp4", frames, "-c:v libx264 -crf 26 -g 4 -pix_fmt yuv420p")
    return play(path, *frames.shape[1:3])


@pytest.mark.parametrize(
    ("colour", "brightness"), [((0, 0, 0), 0), ((0, 0, 255), 1), ((51, 51, 51), 0.2)]
)
def test_brightness_is_that_of_the_strongest_channel(colour, brightness):
    assert measure(np.full((5, 16, 16, 3), colour, np.uint8))["brightness"] == brightness


def test_motion_is_the_share_of_the_picture_that_changes():
    frames = np.full((49, 64, 96, 3), 100, np.uint8)
    frames[-1, :32, :48, 0] = 40

    assert measure(frames)["motion"] == 0.25


def test_a_codecs_flicker_is_no_motion(tmp_path):
    assert measure(through_h264(cards(1, 128, 192).repeat(17, 0), tmp_path))["motion"] == 0


@pytest.mark.parametrize(
    ("rows", "columns", "share"), [(16, 0, 0.25), (0, 48, 0.5), (32, 48, 0.75)]
)
def test_bars_are_measured_through_a_codec(tmp_path, rows, columns, share):
    picture = cards(9, 128 - 2 * rows, 192 - 2 * columns)
    frames = np.pad(picture, ((0, 0), (rows, rows), (columns, columns), (0, 0)))

    assert measure(through_h264(frames, tmp_path))["bars"] == share


def test_dark_pictures_have_no_bars():
    y, x = np.ogrid[-64:64, -96:96]
    moon = np.where(np.hypot(y, x) < 40, 200, 0)
    night_sky = np.where(y + 0 * x > 0, 200, 0)

    for picture in (moon, night_sky, 0 * moon):
        assert measure(picture.astype(np.uint8)[None, ..., None].repeat(3, 3))["bars"] == 0


@pytest.mark.parametrize("shape", [(1, 2, 2), (3, 16, 1024), (161, 32, 32)])
def test_any_shape_gives_a_few_short_values(shape):
    assert len(json.dumps(measure(noise(0, *shape)))) < 120


@pytest.mark.parametrize("num_frames", [1, 5])
def test_a_fingerprint_holds_the_quarters_colours_and_the_bright_cells(num_frames):
    frames = np.full((num_frames, 64, 96, 3), (1, 2, 3), np.uint8)
    frames[:, :32, 48:] = 0xA0, 0xB0, 0xC0

    red, green, blue, cells = "01a00101", "02b00202", "03c00303", "0f" * 4 + "00" * 4
    assert measure(frames)["fingerprint"] == red + green + blue + cells
