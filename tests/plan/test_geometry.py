"""The lengths that a model takes, and the frames behind each latent frame."""

from fractions import Fraction

import pytest

from latentprep.plan.geometry import COGVIDEOX, Geometry
from latentprep.plan.shapes import frames_in_each_latent

IN_CHUNKS = Geometry(
    size_multiple=32,
    temporal_stride=4,
    fps=Fraction(24),
    frame_buckets=(22,),
    legal_remainders=(5,),
    chunk_frames=17,
)


@pytest.mark.parametrize(
    ("geometry", "length", "below", "above"),
    [
        (COGVIDEOX, 3, 1, 4),
        (COGVIDEOX, 50, 49, 52),
        (IN_CHUNKS, 4, 1, 5),
        (IN_CHUNKS, 17, 5, 22),
        (IN_CHUNKS, 121, 107, 124),
    ],
)
def test_an_illegal_length_lies_between_two_legal_ones(geometry, length, below, above):
    assert (geometry.round_down(length), geometry.round_up(length)) == (below, above)
    assert [geometry.takes(n) for n in (below, length, above)] == [True, False, True]


@pytest.mark.parametrize(
    ("chunks", "sizes"),
    [
        ({}, [1]),
        ({}, [1, 4, 4]),
        ({}, [4, 4]),
        ({"chunk_frames": 17}, [1]),
        ({"chunk_frames": 17}, [1, 4, 4, 4, 4, 1, 4, 4, 4, 4, 1, 4]),
    ],
)
def test_each_chunk_begins_with_the_frames_that_are_left_over(chunks, sizes):
    assert frames_in_each_latent(sum(sizes), {"temporal_stride": 4, **chunks}) == sizes
