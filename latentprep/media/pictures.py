"""Probe and read stills and animated pictures with Pillow."""

import io
import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from latentprep.errors import Reason, Rejected
from latentprep.media.container import check_jpeg
from latentprep.media.info import (
    MAX_PIXELS,
    FrameRequest,
    MediaInfo,
    Orientation,
    Scaled,
    Scaling,
    check_frame_size,
    too_large,
)
from latentprep.media.timing import time_animation

logger = logging.getLogger(__name__)

# Further frames in other formats are pages, previews or depth maps.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_FORMATS = ("JPEG", *_ANIMATED_FORMATS, "BMP", "TIFF", "PPM", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")
_EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}
# Pillow's plugins report bad data in all these ways.
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    EOFError,
    ValueError,
    IndexError,
    RuntimeError,
    struct.error,
)


def probe_picture(path: Path, head: bytes) -> MediaInfo | None:
    """Describe the file, or return None if it is not a picture. `head` is its first bytes."""
    try:
        with _open(path) as image:
            orientation = _orientation_of(image, path)
            size_hw = orientation.swap((image.height, image.width))
            delays_ms = _frame_delays(image)
            if isinstance(image, JpegImagePlugin.JpegImageFile):
                check_jpeg(path.read_bytes())
    except UnidentifiedImageError as error:
        if head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
            message = "is a HEIC picture. To read it, run: pip install pillow-heif"
            raise Rejected(message, Reason.UNSUPPORTED) from error
        return None
    if len(delays_ms) < 2:
        return MediaInfo(kind="still", size_hw=size_hw, num_frames=1, orientation=orientation)
    return MediaInfo(
        kind="animation",
        size_hw=size_hw,
        num_frames=len(delays_ms),
        orientation=orientation,
        **time_animation(delays_ms),
    )


def read_frames(path: Path, info: MediaInfo, request: FrameRequest) -> Iterator[Scaled]:
    with _open(path) as image:
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            yield {scaling: _read_jpeg(path, info, scaling) for scaling in request.scalings[0]}
            return
        for index, scalings in request.scalings.items():
            if info.kind == "animation":
                image.seek(index + _first_shown_frame(image))
            srgb = _to_srgb(image, path)
            yield {scaling: _resize(srgb, info, scaling) for scaling in scalings}


def _read_jpeg(path: Path, info: MediaInfo, scaling: Scaling) -> NDArray[np.uint8]:
    """Decode at a fraction of the size, which is faster. Twice the target keeps the detail."""
    height, width = info.orientation.swap(scaling[0])
    with _open(path) as image:
        draft = image.draft(None, (2 * width, 2 * height))
        return _resize(_to_srgb(image, path), info, scaling, box=draft and draft[1])


def _resize(
    image: Image.Image,
    info: MediaInfo,
    scaling: Scaling,
    box: tuple[float, float, float, float] | None = None,
) -> NDArray[np.uint8]:
    height, width = info.orientation.swap(scaling[0])
    resized = image.resize((width, height), Image.Resampling[scaling[1].upper()], box)
    return info.orientation.apply(np.asarray(resized))


@cache
def _formats() -> tuple[str, ...]:
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    # Editors leave megabytes of history in PNGs, and Pillow's own limit is 1 MB.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 << 20)
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(name for name in (*_FORMATS, "HEIF") if name in Image.OPEN)


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    try:
        with path.open("rb") as file, Image.open(file, formats=_formats()) as image:
            check_frame_size(image.height, image.width)
            yield image
    except (Rejected, UnidentifiedImageError):
        raise
    except Image.DecompressionBombError as error:
        raise too_large(f"more than {2 * MAX_PIXELS // 10**6} megapixels") from error
    except _DECODE_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # the disk, not the data
            raise
        raise Rejected.damaged(error) from error


def _orientation_of(image: Image.Image, path: Path) -> Orientation:
    if image.format == "TIFF":  # Pillow turns these upright itself
        return Orientation()
    if image.format == "PNG":
        image.load()  # getexif would, and damage to the pixels must not pass for bad EXIF
    try:
        code = image.getexif().get(ExifTags.Base.Orientation, 1)
    except _DECODE_ERRORS as error:
        logger.warning("%s: its EXIF is unusable (%s), so it is read as stored.", path, error)
        code = 1
    return _EXIF_ORIENTATIONS.get(code, Orientation())


def _first_shown_frame(image: Image.Image) -> int:
    """An APNG may open with a picture for viewers that cannot animate."""
    return int(image.info.get("default_image", False))


def _frame_delays(image: Image.Image) -> list[float]:
    if image.format not in _ANIMATED_FORMATS or not getattr(image, "is_animated", False):
        return []
    delays_ms = []
    for index in range(_first_shown_frame(image), getattr(image, "n_frames", 1)):
        image.seek(index)
        image.load()
        delay_ms = image.info.get("duration", 0)
        delays_ms.append(delay_ms if delay_ms > 10 else 100)  # as browsers play them
    return delays_ms


def _to_srgb(image: Image.Image, path: Path) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them
        image = _to_eight_bits(image)
    alpha = None
    mode = image.mode if image.mode in ("CMYK", "LAB") else Image.getmodebase(image.mode)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image.convert("RGB" if mode == "P" else mode)
    if profile:
        image = _apply_profile(image, profile, path)
    image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    values_HW, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    is_32_bit_tiff = image.mode == "I" and image.format == "TIFF"
    if is_32_bit_tiff or not values_HW.max() <= 1.5 * white:
        message = "holds numbers with no agreed black and white. Save it with 8 or 16 bits."
        raise Rejected(message, Reason.UNSUPPORTED)
    levels_HW = np.rint((values_HW * (255 / white)).clip(0, 255)).astype(np.uint8)
    levels_HW[values_HW == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(levels_HW)


def _apply_profile(image: Image.Image, profile: bytes, path: Path) -> Image.Image:
    srgb = ImageCms.createProfile("sRGB")
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    except ImageCms.PyCMSError as error:
        logger.warning("%s: its ICC profile is unusable (%s), so it is read as sRGB.", path, error)
        return image
