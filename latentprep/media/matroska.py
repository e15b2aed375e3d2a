"""Check a Matroska or WebM file's structure, since FFmpeg skips broken parts without an error."""

from pathlib import Path
from typing import BinaryIO

from latentprep.errors import Rejected

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675


def check_structure(path: Path) -> None:
    """Walk the elements' headers, down to the blocks, and read no frame."""
    file_size = path.stat().st_size
    end = None  # a recording that was never finalised states no size, and may stop anywhere
    with path.open("rb") as file:
        while file.tell() < (end or file_size):
            (element, _), (marked_size, length) = _read_number(file), _read_number(file)
            if not length:
                break
            all_ones = (1 << 7 * length) - 1  # stands for an unknown size
            size = marked_size & all_ones
            if element == _SEGMENT and size not in (all_ones, 0):
                end = file.tell() + size
                if end > file_size:
                    raise Rejected.damaged(f"it is cut off, at {file_size:,} of {end:,} bytes")
            elif element not in (_SEGMENT, _CLUSTER):
                if end and file.tell() + size > end:
                    raise _broken(file)
                file.seek(min(file.tell() + size, file_size))


def _read_number(file: BinaryIO) -> tuple[int, int]:
    """Return an EBML number with its length marker, and its length: 0 at the end of the file."""
    first = file.read(1)
    if first == b"\0":
        raise _broken(file)
    length = 9 - first[0].bit_length() if first else 0
    data = first + file.read(max(0, length - 1))
    return int.from_bytes(data, "big"), length if len(data) == length else 0


def _broken(file: BinaryIO) -> Rejected:
    return Rejected.damaged(f"its structure breaks at byte {file.tell():,}")
