"""One interface over the three decoders, and the choice among them."""

from collections.abc import Iterator

from latentprep.core.errors import Reason, Rejected, blaming_the_file
from latentprep.media import decord_reader, frame_folder, pictures, pyav_reader
from latentprep.media.info import Decoder, DecoderChoice, FrameRequest, MediaInfo, Scaled, Source
from latentprep.media.probe import check_unchanged
from latentprep.media.shortage import DOUBTFUL_REASONS, ruling_out_a_shortage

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


def read_frames(source: Source, request: FrameRequest, decoder: Decoder) -> Iterator[Scaled]:
    """Yield each asked frame at its asked sizes, or raise `Rejected`."""
    try:
        with blaming_the_file():
            yield from _with_a_second_try(source, request, decoder)
    except Rejected:
        check_unchanged(source)  # a file that is being overwritten must not pass for a damaged one
        raise


def _with_a_second_try(source: Source, request: FrameRequest, decoder: Decoder) -> Iterator[Scaled]:
    read = frame_folder.read_frames if source.info.kind == "frames" else _READERS[decoder]
    num_read = 0
    try:
        for scaled in read(source.location.path, source.info, request):
            yield scaled
            num_read += 1
        return
    except Rejected as error:
        if error.reason not in DOUBTFUL_REASONS or num_read == len(request.scalings):
            raise
    rest = FrameRequest(dict(list(request.scalings.items())[num_read:]), threads=1)
    with ruling_out_a_shortage():
        yield from read(source.location.path, source.info, rest)
