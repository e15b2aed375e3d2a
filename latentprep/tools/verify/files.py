"""Check one file against its record, and its tensors against dataset_info.json."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from latentprep.store.rows import Row
from latentprep.store.staging import Record

Shape = tuple[int | range, ...]
_ANY = range(1, 2**31)


@dataclass(frozen=True, slots=True)
class NamedFile:
    path: str
    kind: str  # a row's field, or "text"
    row: Row | None  # None for the empty caption
    record: Record | None


def problem_of(file: NamedFile, root: Path, info: Row) -> str | None:
    try:
        data = (root / file.path).read_bytes()
    except FileNotFoundError:
        return "is missing"
    except PermissionError:
        raise  # no sign of damage
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if file.record is None:
        return "has another size than was written, or no recorded checksum"
    if hashlib.sha256(data).hexdigest() != file.record.sha256:
        return "fails its checksum"
    if not file.path.endswith(".pt"):
        return None
    try:
        value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # noqa: BLE001 - this is the finding
        return f"cannot be loaded ({type(error).__name__})"
    return _tensor_problem(value, file, info)


def _tensor_problem(value: Any, file: NamedFile, info: Row) -> str | None:
    section = info.get("latents" if file.kind.endswith("_latent") else "text")
    if not section:
        return "belongs to a model that dataset_info.json does not describe"
    is_dict = file.kind == "prompt_extras"
    tensors = list(value.values()) if is_dict and isinstance(value, dict) else [value]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        return "holds something else than tensors"
    if not is_dict and not _fits(value.shape, shape := _shape_of(file, section)):
        expected = ", ".join("any" if isinstance(side, range) else str(side) for side in shape)
        return f"has the shape {list(value.shape)}, and its row needs [{expected}]"
    for tensor in (tensor for tensor in tensors if tensor.dtype != torch.bool):
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype != section["dtype"] and file.kind != "image_embed":  # whose dtype is not recorded
            return f"is {dtype}, and dataset_info.json says {section['dtype']}"
        if not tensor.isfinite().all():
            return "holds a NaN or an infinity"
    return None


def _shape_of(file: NamedFile, section: Row) -> Shape:
    if file.kind == "image_embed":
        return _ANY, _ANY
    if file.kind == "prompt_embed":
        most = section["max_tokens"]
        return most if section["padding_stored"] else range(most + 1), section["width"]
    assert file.row
    metadata, stride = file.row["metadata"], section["spatial_stride"]
    frames = (metadata["num_frames"] - 1) // section["temporal_stride"] + 1
    if file.kind == "image_latent" and section["first_frame"] == "alone":
        frames = 1
    return (
        2 * section["channels"],
        frames,
        metadata["height"] // stride,
        metadata["width"] // stride,
    )


def _fits(actual: torch.Size, shape: Shape) -> bool:
    return len(actual) == len(shape) and all(
        size in side if isinstance(side, range) else size == side
        for size, side in zip(actual, shape, strict=True)
    )
