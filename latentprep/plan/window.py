"""Where a clip may be cropped from a picture that has black bars.

The whole frame is scaled, and the crop stays between the bars. So a mask or a control of any size
follows exactly, and no reader needs to know of bars.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from latentprep.media.info import NO_BARS, Margins, Size, size_within

_REACH = Fraction(3, 2)  # pixels, over which bicubic scaling carries an edge into the picture
_ROUNDING = 2  # pixels: one at each bar


class Window(NamedTuple):
    resized_hw: Size  # of the whole frame
    corner_yx: Size
    size_hw: Size  # at least the bucket's


def between_bars(source_hw: Size, bars: Margins, scaled_hw: Size, bucket_hw: Size) -> Window:
    """`scaled_hw` is what the picture alone would be scaled to."""
    if bars == NO_BARS:
        return Window(scaled_hw, (0, 0), scaled_hw)
    picture_hw, (top, _, left, _) = size_within(bars, source_hw), bars
    if scaled_hw == picture_hw:
        return Window(source_hw, (top, left), picture_hw)
    pairs = bars[:2], bars[2:]
    scales = [Fraction(*sides) for sides in zip(scaled_hw, picture_hw, strict=True)]
    guards = [
        math.ceil(max(_REACH, _REACH * s)) * any(p) for s, p in zip(scales, pairs, strict=True)
    ]
    needed = (n + (2 * g + _ROUNDING) * bool(g) for n, g in zip(bucket_hw, guards, strict=True))
    zoom = max(Fraction(max(n, side), side) for n, side in zip(needed, scaled_hw, strict=True))

    def along(axis: int) -> tuple[int, int, int]:
        side = source_hw[axis]
        resized = math.ceil(side * scales[axis] * zoom)
        before, after = (-(-bar * resized // side) + guards[axis] for bar in pairs[axis])
        return resized, before, resized - before - after

    return Window(*zip(along(0), along(1), strict=True))
