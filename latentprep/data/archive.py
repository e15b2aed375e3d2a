"""Load what torch.save wrote, and notice damage.

Such a file is a zip archive with a checksum for each entry. torch.load ignores them, so it takes a
flipped bit or a block of zeros for data.
"""

import struct
import sys
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from latentprep.data.checksum import crc32
from latentprep.errors import Rejected

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields that follow it
# The dtype and shape that a pickle stands for. Unpickling costs more than reading a small tensor,
# and all tensors of one shape have the same pickle.
_layouts: dict[bytes, tuple[torch.dtype, torch.Size]] = {}


def load_saved(path: Path, *, lazily: bool = False) -> Any:
    """Return a file's tensor or dict, on the CPU. `lazily` neither reads nor checks its values."""
    try:
        if lazily:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        with path.open("rb") as file:
            return _load(file)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{path}: no such file. Run prepare_dataset.py again to restore it."
        ) from error
    except PermissionError as error:
        raise Rejected.from_os_error(error).about(path) from error
    except MemoryError:
        raise
    except Exception as error:  # damage makes zipfile and the unpickler raise almost anything
        raise Rejected(
            f"{path}: cannot be loaded ({error}). Delete it and run prepare_dataset.py again."
        ) from error


def _load(file: BinaryIO) -> Any:
    entries = _checked_entries(file)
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


def _checked_entries(file: BinaryIO) -> dict[str, NDArray[np.uint8]]:
    """Return each entry's bytes, by its name below the archive's one folder."""
    content = np.empty(file.seek(0, 2), np.uint8)
    file.seek(0)
    content = content[: file.readinto(content)]  # type: ignore[attr-defined]
    entries = {}
    for entry in zipfile.ZipFile(file).infolist():
        lengths = _LOCAL_HEADER.unpack_from(content.data, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        data = content[start : start + entry.file_size]
        if crc32(data) != entry.CRC:
            raise ValueError(f"its entry {entry.filename!r} fails its checksum")
        entries[entry.filename.partition("/")[2]] = data
    return entries
