"""One interface over the three decoders, and the choice among them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from latentprep.errors import Reason, Rejected
from latentprep.media import decord_reader, pictures, pyav_reader
from latentprep.media.info import Decoder, DecoderChoice, FrameRequest, MediaInfo, Source
from latentprep.media.probe import check_unchanged

_READERS = {
    "pyav": pyav_reader.read_frames,
    "decord": decord_reader.read_frames,
    "pillow": pictures.read_frames,
}


def choose_decoder(info: MediaInfo, choice: DecoderChoice) -> Decoder:
    if info.kind != "video":
        return "pillow"
    if choice != "decord":
        return "pyav"  # faster than decord, and it alone reports damage: see docs/performance.md
    if info.decord_obstacle:
        raise Rejected(
            f"decord would misread {info.decord_obstacle}. Use --decoder auto.",
            Reason.WRONG_DECODER,
        )
    return "decord"


def read_frames(
    source: Source, request: FrameRequest, decoder: Decoder
) -> Iterator[NDArray[np.uint8]]:
    """Yield upright sRGB frames, uint8 [H, W, 3], or raise `Rejected`. Read it to the end."""
    try:
        try:
            yield from _READERS[decoder](source.path, source.info, request)
        finally:
            # On failure too: a file that is being overwritten must not pass for a damaged one.
            check_unchanged(source)
    except OSError as error:
        raise Rejected.from_os_error(error) from error
