from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentprep.errors import Rejected
from latentprep.media.info import MediaInfo
from latentprep.plan.clip import SIZE_BUCKETS, ClipRules, plan_clip


def plan(num_frames=49, size_hw=(480, 720), kind="video", seed=0, **rules):
    defaults = {
        "fit": "stretch",
        "max_num_frames": 49,
        "frame_buckets": (49,),
        "height_buckets": SIZE_BUCKETS,
        "width_buckets": SIZE_BUCKETS,
    }
    info = MediaInfo(kind=kind, size_hw=size_hw, num_frames=num_frames)
    return plan_clip(info, ClipRules(**defaults | rules), Random(seed))


@pytest.mark.parametrize(
    ("num_frames", "buckets", "frames"),
    [
        (200, (49,), range(0, 196, 4)),
        (97, (49,), range(49)),
        (200, (17, 49, 81), range(0, 196, 4)),  # capped at 49
        (200, (17, 53), range(0, 159, 3)),  # the cap picks the bucket, and does not cut it
        (25, (17, 33), range(17)),
        (60, (45, 53), range(45)),  # a tie goes to the first listed
        (60, (53, 45), range(53)),
        (46, (9, 17, 49), range(0, 34, 2)),  # 49 is nearest, but does not fit
    ],
)
def test_frames(num_frames, buckets, frames):
    assert plan(num_frames, frame_buckets=buckets).frames == tuple(frames)


def test_a_short_clip_is_rejected_but_a_still_is_not():
    with pytest.raises(Rejected, match="has 48 frames, but the shortest bucket needs 49"):
        plan(48)
    assert plan(1, kind="still").frames == (0,)


def test_each_side_snaps_on_its_own():
    assert plan(size_hw=(1080, 1920)).size_hw == (1024, 1536)
    assert plan(size_hw=(288, 100)).size_hw == (256, 256)


def test_the_centre_crop_truncates_the_free_side():
    clip = plan(size_hw=(1080, 1920), fit="center", height_buckets=(480,), width_buckets=(720,))

    assert (clip.resized_hw, clip.crop_yx, clip.resampling) == ((480, 853), (0, 66), "bicubic")


def test_a_random_crop_reaches_every_offset():
    buckets = {"height_buckets": (32,), "width_buckets": (32,)}
    crops = {plan(size_hw=(35, 32), fit="random", seed=s, **buckets).crop_yx for s in range(60)}

    assert crops == {(0, 0), (1, 0), (2, 0), (3, 0)}


def test_a_sliver_is_not_blown_up_to_cover_its_bucket():
    with pytest.raises(Rejected, match="megapixels"):
        plan(size_hw=(1, 60_000), fit="center")


@given(
    st.integers(1, 5000), st.lists(st.integers(1, 130), min_size=1, max_size=4), st.integers(1, 200)
)
def test_frames_are_evenly_spaced_inside_the_source(num_frames, buckets, cap):
    rules = {"frame_buckets": tuple(buckets), "max_num_frames": cap}
    if num_frames < min(buckets):
        with pytest.raises(Rejected):
            plan(num_frames, **rules)
        return
    frames = plan(num_frames, **rules).frames

    assert len(frames) in buckets
    stride = frames[1] if frames[1:] else num_frames
    assert frames == tuple(range(0, num_frames, stride))[: len(frames)]
    assert (stride + 1) * len(frames) > num_frames  # no longer stride would do


@given(
    st.integers(50, 5000),
    st.integers(50, 5000),
    st.sampled_from(["center", "random"]),
    st.integers(),
)
def test_a_crop_lies_inside_a_picture_of_the_source_shape(height, width, fit, seed):
    clip = plan(size_hw=(height, width), fit=fit, seed=seed)

    for start, length, limit in zip(clip.crop_yx, clip.size_hw, clip.resized_hw, strict=True):
        assert 0 <= start <= limit - length
    assert clip.resized_hw[1] / clip.resized_hw[0] == pytest.approx(width / height, rel=1 / 256)
