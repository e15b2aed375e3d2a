"""Each frame is taken at the time at which a player shows it."""

from fractions import Fraction

import pytest
from PIL import Image

from latentprep.core.location import Location
from latentprep.media.probe import probe
from latentprep.plan.ranges import cut
from latentprep.plan.timeline import retime
from latentprep.sources.item import TimeRange
from tests.media.test_video import read, reason_for
from tests.plan.test_plan import settings
from tests.support.known_media import H264, LOSSLESS, cards, ffmpeg, numbers_on, write_video

MPEG2 = "-c:v mpeg2video -bf 2 -q:v 1"


def shown_at_8_fps(path):
    """Return the number on the card at each eighth of a second."""
    numbers = numbers_on(read(path))
    timeline = retime(
        probe(Location(path)).info, settings(clip_mode="head", target_fps=Fraction(8))
    )
    return [numbers[frame] for frame in timeline.frames]


def animation(path, format_, delays_ms):
    first, *rest = map(Image.fromarray, cards(len(delays_ms)))
    first.save(path, format_, save_all=True, append_images=rest, duration=delays_ms)
    return path


def joined(path, *options_of_parts):
    """Put streams of 12 cards each end to end, as `cat` does."""
    parts = [
        write_video(path, cards(12, first=12 * number), options).read_bytes()
        for number, options in enumerate(options_of_parts)
    ]
    path.write_bytes(b"".join(parts))
    return path


def with_last_duration(path, options, seconds):
    plain = write_video(path.with_stem("plain"), cards(12), options)
    # MP4 keeps durations in decoding order, and Matroska beside each frame.
    is_last = "eq(N,11)" if path.suffix == ".mp4" else "gt(PTS*TB,10.5/24)"
    stretch = f"setts=pts=PTS:dts=DTS:duration='if({is_last},{seconds}/TB,DURATION)'"
    ffmpeg("-i", plain, f"-c copy -bsf:v {stretch}", path)
    return path


@pytest.mark.parametrize("format_", ["GIF", "PNG", "WEBP", "AVIF"])
def test_a_pause_at_the_end_of_an_animation_stays_there(tmp_path, format_):
    path = animation(tmp_path / "a", format_, [250] * 4 + [2000])

    assert shown_at_8_fps(path) == [0, 1, 1, 2, 2, 3, 3] + [4] * 17
    assert probe(Location(path)).info.fps == 4


def test_an_uneven_animation_keeps_its_last_pause(tmp_path):
    path = animation(tmp_path / "a", "PNG", [125, 125, 500, 125, 1000])

    assert shown_at_8_fps(path) == [0, 1, 2, 2, 2, 2, 3] + [4] * 8


def test_delays_that_were_rounded_keep_their_mean_rate(tmp_path):
    assert probe(Location(animation(tmp_path / "a", "GIF", [30, 30, 40] * 4))).info.fps == 30


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("reordering", ["-bf 0", "-x264-params b-adapt=0"])
@pytest.mark.parametrize(("seconds", "repeats"), [(2.1, 16), (0.2, 0), (0.002, 0)])
def test_a_last_frame_counts_only_if_it_is_held(tmp_path, name, reordering, seconds, repeats):
    path = with_last_duration(tmp_path / name, f"{H264} {reordering}", seconds)

    assert shown_at_8_fps(path) == [0, 3, 6, 9] + [11] * repeats
    assert probe(Location(path)).info.fps == 24


@pytest.mark.parametrize(
    "muxing", ["", "-movflags frag_keyframe+empty_moov", "-output_ts_offset 7"]
)
@pytest.mark.parametrize("frame", [1, 8, 11])
def test_a_pause_among_reordered_frames_is_not_taken_for_the_last_frames(tmp_path, frame, muxing):
    pause = f"-vf setpts='(N+48*gte(N,{frame}))/24/TB' -fps_mode vfr -x264-params b-adapt=0"
    path = write_video(tmp_path / "a.mp4", cards(12), f"{pause} {muxing}")

    assert len(shown_at_8_fps(path)) == 20


@pytest.mark.parametrize(
    ("name", "codec", "second_part"),
    [
        ("a.mpg", MPEG2, ""),
        ("a.mpg", MPEG2, "-output_ts_offset 600"),
        ("a.ts", MPEG2, ""),
        ("a.ts", H264, ""),
        ("a.ts", H264, "-output_ts_offset 600"),
        ("a.ts", H264, "-output_ts_offset 3 -mpegts_flags initial_discontinuity"),
        ("a.m2ts", H264, "-output_ts_offset 3 -mpegts_flags initial_discontinuity"),
    ],
)
def test_joined_streams_play_one_after_the_other(tmp_path, name, codec, second_part):
    path = joined(tmp_path / name, codec, f"{codec} {second_part}", codec)

    assert shown_at_8_fps(path) == list(range(0, 36, 3))
    assert probe(Location(path)).info.fps == pytest.approx(24, rel=0.002)


@pytest.mark.parametrize("offset", [0, 0.02])
def test_joined_matroska_files_are_not_shuffled_together(tmp_path, offset):
    path = joined(tmp_path / "a.mkv", H264, f"{H264} -output_ts_offset {offset}")

    assert shown_at_8_fps(path) == list(range(0, 24, 3))


@pytest.mark.parametrize(("name", "seconds"), [("a.ts", 3), ("a.mp4", 30), ("a.mkv", 30)])
def test_a_frame_that_is_held_is_no_jump_of_the_clock(tmp_path, name, seconds):
    pause = f"-vf setpts='(N/24+{seconds}*gte(N,6))/TB' -fps_mode vfr -bf 0 -g 6"
    path = write_video(tmp_path / name, cards(12), pause)

    assert shown_at_8_fps(path) == [0, 3] + [5] * 8 * seconds + [6, 9]


def test_a_transport_stream_that_lost_whole_frames_is_not_taken_for_a_joined_one(tmp_path):
    path = write_video(tmp_path / "a.ts", cards(36), f"{H264} -g 12 -bf 0 -sc_threshold 0")
    data = path.read_bytes()
    starts = [n for n in range(0, len(data), 188) if data[n : n + 3] == b"\x47\x41\x00"]
    path.write_bytes(data[: starts[7]] + data[starts[12] :])

    assert reason_for(path) == "damaged"


def test_two_frames_with_one_timestamp_do_not_hide_a_varying_rate(tmp_path):
    # Two seconds at 8 frames a second, of which 3 and 4 share a time, and then 2 a second.
    times = "-vf setpts='if(lt(N,16),N-eq(N,4),4*N-48)' -fps_mode passthrough"
    path = write_video(tmp_path / "a.mkv", cards(24), f"{times} {LOSSLESS}", fps=8)

    first, part = cut(probe(Location(path)).info, TimeRange(2, 4))

    assert (first, part.num_frames) == (16, 4)
    assert shown_at_8_fps(path)[5:17] == list(range(5, 17))
