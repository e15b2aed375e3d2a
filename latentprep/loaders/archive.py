"""Load what torch.save wrote, and notice damage.

Such a file is a zip archive with a checksum for each entry. torch.load ignores them, so it takes a
flipped bit or a block of zeros for data.
"""

import os
import struct
import sys
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from latentprep.core.errors import Rejected
from latentprep.loaders.checksum import crc32

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields that follow it
# The dtype and shape that a pickle stands for. Unpickling costs more than reading a small tensor,
# and all tensors of one shape have the same pickle.
_layouts: dict[bytes, tuple[torch.dtype, torch.Size]] = {}


class ReadBuffer(threading.local):
    """Memory that a thread reads file after file into. Fresh pages cost more than the reading."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._memory):
            self._memory = np.empty(size, np.uint8)
        return self._memory[:size]


def load_saved(path: Path, buffer: ReadBuffer | None = None, *, lazily: bool = False) -> Any:
    """Return a file's tensor or dict, on the CPU. `lazily` neither reads nor checks its values.

    With a `buffer`, a bare tensor lasts only until this thread's next load into that buffer.
    """
    try:
        with path.open("rb") as file:
            if lazily:
                with _blaming_damage(path):
                    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            size = os.fstat(file.fileno()).st_size
            content = buffer.take(size) if buffer else np.empty(size, np.uint8)
            content = content[: file.readinto(content.data)]
            with _blaming_damage(path):
                return _decode(file, content)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{path}: no such file. Run prepare_dataset.py again to restore it."
        ) from error
    except OSError as error:  # the file may be whole, so nobody must be told to delete it
        raise Rejected.from_os_error(error).about(path) from error


@contextmanager
def _blaming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # damage makes zipfile and the unpickler raise almost anything
        raise Rejected(
            f"{path}: cannot be loaded ({error}). Delete it and run prepare_dataset.py again."
        ) from error


def _decode(file: BinaryIO, content: NDArray[np.uint8]) -> Any:
    entries = _checked_entries(file, content)
    pickle, values = entries["data.pkl"].tobytes(), entries.get("data/0")
    is_native = "byteorder" in entries and entries["byteorder"].tobytes().decode() == sys.byteorder
    if values is not None and is_native and pickle in _layouts:
        dtype, shape = _layouts[pickle]
        return torch.frombuffer(values, dtype=dtype).view(shape)
    file.seek(0)
    loaded = torch.load(file, map_location="cpu", weights_only=True)
    is_plain = type(loaded) is torch.Tensor and loaded.is_contiguous() and not loaded.requires_grad
    if is_plain and values is not None and 0 < loaded.nbytes == len(values):
        _layouts[pickle] = loaded.dtype, loaded.shape
    return loaded


def _checked_entries(file: BinaryIO, content: NDArray[np.uint8]) -> dict[str, NDArray[np.uint8]]:
    """Return each entry's bytes, by its name below the archive's one folder."""
    entries = {}
    for entry in zipfile.ZipFile(file).infolist():
        lengths = _LOCAL_HEADER.unpack_from(content.data, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        data = content[start : start + entry.file_size]
        if crc32(data) != entry.CRC:
            raise ValueError(f"its entry {entry.filename!r} fails its checksum")
        entries[entry.filename.partition("/")[2]] = data
    return entries
