"""Read plain videos with decord."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from latentprep.errors import Reason, Rejected
from latentprep.media import pyav_reader
from latentprep.media.info import FrameRequest, MediaInfo

_MIN_WIDTH = 64  # in narrower frames, decord can take a row's padding for a fourth channel


def read_frames(path: Path, info: MediaInfo, request: FrameRequest) -> Iterator[NDArray[np.uint8]]:
    """Yield sRGB frames, uint8 [H, W, 3]. decord always scales with its own filter."""
    import decord  # not every platform has it

    # decord conceals damage and gives no sign of it, so PyAV vouches for the frames first.
    for _ in pyav_reader.decode_frames(path, info, request):
        pass

    height, width = request.size_hw
    widening = math.ceil(_MIN_WIDTH / width)
    wanted = set(request.indices)
    try:
        reader = decord.VideoReader(
            str(path.absolute()), height=height, width=width * widening, num_threads=request.threads
        )
        if len(reader) != info.num_frames:
            raise _failure(f"it counts {len(reader)} frames of {info.num_frames}")
        # One by one: get_batch and skip_frames seek, and land on wrong frames in an open GOP.
        for index in range(request.indices[-1] + 1):
            frame = reader.next()
            if index in wanted:
                yield _narrowed(frame.asnumpy(), widening)
    except (decord.DECORDError, RuntimeError) as error:
        raise _failure(str(error).strip()) from error


def _narrowed(pixels_HWC: NDArray[np.uint8], factor: int) -> NDArray[np.uint8]:
    if factor == 1:
        return pixels_HWC
    return np.asarray(Image.fromarray(pixels_HWC).reduce((factor, 1)))


def _failure(detail: str) -> Rejected:
    return Rejected(f"decord fails on it ({detail}). Use --decoder auto.", Reason.WRONG_DECODER)
