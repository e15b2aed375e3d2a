"""Cheap facts about a clip's pixels, taken while they are in memory anyway.

They come from a fixed grid of points in a few frames, so their cost does not grow with the clip.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Statistics = dict[str, Any]  # JSON values; a row's `statistics`

COLOUR_BYTES, PATTERN_BYTES = 12, 8  # the two parts of a fingerprint

_SIDE = 32  # of the grid
_MAX_FRAMES = 8
_BLACK = 16  # the highest level that a codec leaves in a black area
_CODEC_NOISE = 12  # levels by which a still picture can flicker
_POOL = np.repeat(np.eye(8, dtype=np.float32), 4, axis=1) / 4  # averages the grid into 8 bands


def measure(pixels_FHWC: NDArray[np.uint8]) -> Statistics:
    """Describe an sRGB clip. docs/report.md defines the values."""
    indices = _grid(*pixels_FHWC.shape[:3])
    points_CFHW = pixels_FHWC.reshape(-1).take(indices)
    level_FHW = points_CFHW.max(axis=0)
    highest_HW = level_FHW.max(axis=0)
    moves_HW = (points_CFHW.max(axis=1) - points_CFHW.min(axis=1)).max(axis=0) > _CODEC_NOISE
    lit_HW = highest_HW > _BLACK
    return {
        "brightness": round(int(level_FHW.sum()) / level_FHW.size / 255, 3),
        "motion": round(int(np.count_nonzero(moves_HW)) / moves_HW.size, 3),
        "bars": round(1 - (1 - _bars(lit_HW)) * (1 - _bars(lit_HW.T)), 2),
        "fingerprint": _fingerprint(points_CFHW).hex(),
    }


@lru_cache(maxsize=256)
def _grid(frames: int, height: int, width: int) -> NDArray[np.intp]:
    """Return the points' positions in a flattened clip, [3, F, _SIDE, _SIDE]."""
    times = np.linspace(0, frames - 1, min(frames, _MAX_FRAMES)).round().astype(np.intp)
    rows, columns = ((2 * np.arange(_SIDE) + 1) * side // (2 * _SIDE) for side in (height, width))
    channel, time, row, column = np.ix_(np.arange(3), times, rows, columns)
    return np.asarray(((time * height + row) * width + column) * 3 + channel, np.intp)


def _bars(lit_HW: NDArray[np.bool_]) -> float:
    """Return the share of the height that bars take at the top and bottom."""
    if lit_HW[0].any() or lit_HW[-1].any() or not lit_HW.any():
        return 0.0
    first, last = np.flatnonzero(lit_HW.any(axis=1))[[0, -1]].tolist()
    # A subject on a black ground has no straight edge, which a picture between bars has.
    has_edge = lit_HW[[first, last]].sum(axis=1).max() >= 0.75 * lit_HW.any(axis=0).sum()
    is_centred = abs(first - (_SIDE - 1 - last)) <= 2
    return float(1 - (last + 1 - first) / _SIDE) if has_edge and is_centred else 0.0


def _fingerprint(points_CFHW: NDArray[np.uint8]) -> bytes:
    """Return each quarter's mean colour, and a bit for each of 8x8 cells that is a bright one."""
    mean_CHW = points_CFHW.sum(axis=1, dtype=np.float32) / points_CFHW.shape[1]
    cells_CHW = _POOL @ mean_CHW @ _POOL.T
    quarters = cells_CHW.reshape(3, 2, 4, 2, 4).sum(axis=(2, 4)) / 16
    grey_HW = cells_CHW.sum(axis=0)
    is_bright = grey_HW > grey_HW.sum() / 64 + 3  # the margin keeps noise out of a flat picture
    return bytes(quarters.round().astype(np.uint8).tobytes() + np.packbits(is_bright).tobytes())
