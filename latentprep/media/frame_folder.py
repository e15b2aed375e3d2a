"""A folder of pictures, read as a video with no frame rate of its own."""

import re
from collections.abc import Iterator
from pathlib import Path

from latentprep.core.errors import Reason, Rejected
from latentprep.media import pictures
from latentprep.media.info import FrameRequest, MediaInfo, Scaled

_PICTURE_NAME = re.compile(r"[^.].*\.(avif|bmp|jpe?g|png|tiff?|webp)", re.IGNORECASE)
_JPEG_START = b"\xff\xd8\xff"


def list_frames(folder: Path) -> list[Path]:
    """List the pictures in name order, with 2 before 10."""

    def order(path: Path) -> list[str | int]:
        parts = re.split(r"([0-9]+)", path.name)
        return [*(int(part) if n % 2 else part for n, part in enumerate(parts)), 0, path.name]

    return sorted((p for p in folder.iterdir() if _PICTURE_NAME.fullmatch(p.name)), key=order)


def probe_frames(folder: Path) -> MediaInfo:
    frames = list_frames(folder)
    if not frames:
        raise Rejected("is a folder with no pictures in it. List a media file.", Reason.NOT_MEDIA)
    size_hw, corrections = _probe(frames[0]).size_hw, dict[str, int]()
    for index, frame in enumerate(frames):
        for name in _corrections_of(frame):
            corrections.setdefault(name, index)
    return MediaInfo(
        kind="frames", size_hw=size_hw, num_frames=len(frames), corrections=(*corrections.items(),)
    )


def _corrections_of(frame: Path) -> list[str]:
    if frame.is_file() and _head_of(frame).startswith(_JPEG_START):  # none was ever misread
        return []
    try:
        return [name for name, _ in _probe(frame).corrections]
    except Rejected as error:  # raised again if a clip needs this frame
        if error.reason == Reason.DECODER_CRASHED:
            raise
        return ["refused"] if error.reason == Reason.UNSUPPORTED else []


def read_frames(folder: Path, info: MediaInfo, request: FrameRequest) -> Iterator[Scaled]:
    frames = list_frames(folder)
    if len(frames) != info.num_frames:
        raise Rejected.changed()
    for index, scalings in request.scalings.items():
        frame = _probe(frames[index])
        if frame.size_hw != info.size_hw:
            message = f"its frames {frames[0].name} and {frames[index].name} differ in size."
            raise Rejected(f"{message} Keep one video in a folder.", Reason.UNSUPPORTED)
        try:
            yield from pictures.read_frames(frames[index], frame, FrameRequest({0: scalings}))
        except Rejected as error:
            raise error.about(frames[index].name) from error


def _probe(path: Path) -> MediaInfo:
    try:
        info = pictures.probe_picture(path, _head_of(path)) if path.is_file() else None
    except Rejected as error:
        raise error.about(path.name) from error
    if info is None:
        message = f"its frame {path.name} is no picture that can be read. Replace or remove it."
        raise Rejected(message, Reason.DAMAGED)
    return info


def _head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)
