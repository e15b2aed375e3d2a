"""Encode pixels as MP4 and PNG files, in memory."""

import io
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

_MATRIX_BT601 = 6
# The cheapest search for motion halves the time, and costs next to no bytes and no fidelity.
_QUICK_SEARCH = "me=dia:subme=1:partitions=none:weightp=0:b-adapt=0:scenecut=0"
# Without this, x264's result on some processors depends on uninitialised memory.
_REPEATABLE = "cpu-independent=1"
_X264_OPTIONS = {"crf": "16", "preset": "veryfast", "x264-params": f"{_QUICK_SEARCH}:{_REPEATABLE}"}
# Pillow tries every filter on every row, which takes three times as long for the same bytes.
_PNG_OPTIONS = {"pred": "up", "compression_level": "1"}


def mp4_bytes(pixels_FHWC: NDArray[np.uint8], fps: Fraction) -> bytes:
    """Encode RGB frames with even sides as H.264."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, options=dict(_X264_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.height, encoder.width = pixels_FHWC.shape[1:3]
        encoder.pix_fmt = "yuv420p"
        # Tagged BT.601 comes out right in readers that follow tags and in those that ignore them.
        encoder.colorspace = _MATRIX_BT601
        encoder.color_range = ColorRange.MPEG
        encoder.thread_count = 1  # the writer pool supplies the parallelism
        reformatter = VideoReformatter()
        for pixels_HWC in pixels_FHWC:
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(pixels_HWC, format="rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU601,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BILINEAR | Interpolation.ACCURATE_RND,
                threads=1,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def png_bytes(pixels_HWC: NDArray[np.uint8]) -> bytes:
    encoder = av.CodecContext.create("png", "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width = pixels_HWC.shape[:2]
    encoder.pix_fmt, encoder.sample_aspect_ratio = "rgb24", Fraction(1)
    encoder.thread_count, encoder.options = 1, dict(_PNG_OPTIONS)
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels_HWC), format="rgb24")
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))
