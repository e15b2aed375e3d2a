"""Encode pixels as MP4 and PNG files, in memory."""

import io
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

_MATRIX_BT601 = 6
# Without cpu-independent, x264's result on some processors depends on uninitialised memory.
_X264_OPTIONS = {"crf": "16", "preset": "veryfast", "x264-params": "cpu-independent=1"}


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
    buffer = io.BytesIO()
    Image.fromarray(pixels_HWC).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
