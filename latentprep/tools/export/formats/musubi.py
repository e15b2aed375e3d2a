"""musubi-tuner's cache: a latent file and a text file for each row, and a dataset TOML."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from latentprep.core.errors import UsageError
from latentprep.models.families.hunyuan_video import WINDOW_FRAMES
from latentprep.plan.kinds import (
    IMAGE_EMBED,
    IMAGE_LATENT,
    PROMPT_EMBED,
    PROMPT_EXTRAS,
    VIDEO_LATENT,
    Kind,
)
from latentprep.store.musubi import (
    HUNYUAN_VIDEO,
    QWEN_IMAGE,
    WAN,
    Architecture,
    Tensors,
    hunyuan_text,
    keyed,
)
from latentprep.store.schema import Row
from latentprep.tools.export.mirror import Output
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.recipe import Recipe
from latentprep.tools.export.source import ExportSource, generator_of, narrowed

_TOML_HEADER = """\
# Written by latentprep export. To change it, edit a copy.
# It is for training alone: the caching scripts would find no media, and delete the cache.

[general]
enable_bucket = false
"""
_MASK_CHANNELS = 4


@dataclass(frozen=True, slots=True)
class _CacheLayout:
    architecture: Architecture
    dtype: torch.dtype
    max_tokens: int
    text_key: str | None = None  # of an unpadded embedding


_LAYOUTS = {
    "hunyuanvideo": _CacheLayout(HUNYUAN_VIDEO, torch.float16, 256),
    "wan": _CacheLayout(WAN, torch.bfloat16, 512, "varlen_t5"),
    "qwen-image": _CacheLayout(QWEN_IMAGE, torch.bfloat16, 1024, "varlen_vl_embed"),
}


@dataclass(frozen=True, order=True, slots=True)
class _Dataset:
    """One table of the TOML. With a single size in each, the trainer's buckets are ours."""

    medium: str
    width: int
    height: int
    repeats: int
    batch_size: int

    @classmethod
    def of(cls, row: Row) -> "_Dataset":
        (height, width), training = row.clip.size_hw, row.training
        repeats = max(1, round(training.get("repeats", 1)))
        medium = "image" if row.is_still else "video"
        return cls(medium, width, height, repeats, training.get("batch_size", 1))

    @property
    def folder(self) -> str:
        settings = {"repeats": self.repeats, "batch": self.batch_size}
        suffix = "".join(f"_{name}{value}" for name, value in settings.items() if value != 1)
        return f"{self.medium}s_{self.width}x{self.height}{suffix}"

    def table(self, root: Path, lengths: set[int]) -> str:
        path = str(root / self.folder)
        values = {
            f"{self.medium}_directory": path,  # required, though training reads no media
            "cache_directory": path,
            "resolution": [self.width, self.height],
            **({"target_frames": sorted(lengths)} if self.medium == "video" else {}),
            "num_repeats": self.repeats,
            "batch_size": self.batch_size,
        }
        lines = (
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items()
        )
        return "\n[[datasets]]\n" + "".join(lines)


def kinds(folder: ExportSource) -> list[Kind]:
    takes_first_frames = _LAYOUTS[folder.family].architecture is WAN
    first_frames = [IMAGE_LATENT, IMAGE_EMBED] if takes_first_frames else []
    return [VIDEO_LATENT, PROMPT_EMBED, PROMPT_EXTRAS, *first_frames]


def check(folder: ExportSource, options: ExportOptions) -> None:
    is_ti2v = folder.family == "wan" and folder.description["latents"]["first_frame"] == "alone"
    if folder.family not in _LAYOUTS or is_ti2v:
        name = "Wan 2.2 TI2V-5B" if is_ti2v else folder.family
        raise UsageError(
            f"{folder.root}: holds latents of {name}, and --format musubi is for HunyuanVideo, "
            "Wan 2.1, Wan 2.2 A14B and Qwen-Image. Use --format webdataset or parquet."
        )
    path = str(options.to.resolve())
    if set(path) & set("[*?") or not path.isprintable():
        raise UsageError(
            f"{path}: musubi-tuner would not find files under a path with [, *, ? or an "
            "unprintable character in it. Use another --to."
        )
    max_tokens = _LAYOUTS[folder.family].max_tokens
    Recipe(trainer="musubi-tuner", max_tokens=max_tokens, masked=True).check(folder)


def plan(folder: ExportSource, options: ExportOptions) -> Iterator[Output]:
    layout, lengths = _LAYOUTS[folder.family], dict[_Dataset, set[int]]()
    for row in folder.rows():
        dataset, key = _Dataset.of(row), folder.key_of_row(row)
        num_frames, height, width = row.clip.shape
        assert row.origin
        lengths.setdefault(dataset, set()).add(num_frames)
        span = None if row.is_still else (row.origin.start, num_frames)
        if span is None:  # a still is named after its source's size
            height, width = row.origin.size_hw
        metadata = {"width": str(width), "height": str(height)}
        metadata |= {"frame_count": str(num_frames)} if span else {}
        files = {
            layout.architecture.text_name(row.id): partial(_text_file, folder, row),
            layout.architecture.latent_name(row.id, width, height, span): partial(
                _latent_file, folder, row, metadata
            ),
        }
        yield from (Output(f"{dataset.folder}/{name}", key, make) for name, make in files.items())
    # The trainer takes a relative path to start at its working directory.
    tables = (dataset.table(options.to.resolve(), lengths[dataset]) for dataset in sorted(lengths))
    yield Output.index("dataset.toml", _TOML_HEADER + "".join(tables))


def caveats(folder: ExportSource, options: ExportOptions) -> Iterator[str]:
    yield from folder.inventory.left_out(repeats=False)
    if any(repeats % 1 for repeats in folder.inventory.repeats):
        yield "Repeats are rounded to whole numbers of at least 1, which musubi-tuner needs."
    has_windows = folder.family == "hunyuanvideo" and not folder.description["latents"].get(
        "whole_clips"
    )
    if has_windows and any(length > WINDOW_FRAMES for length, _, _ in folder.inventory.buckets):
        yield (
            f"Clips of over {WINDOW_FRAMES} frames were encoded in diffusers' windows, and "
            "musubi-tuner encodes a clip in one pass, which gives other latents. To get those, run "
            "prepare_dataset.py again with --whole_clips, then export again."
        )


def _latent_file(folder: ExportSource, row: Row, metadata: dict[str, str]) -> bytes:
    layout = _LAYOUTS[folder.family]
    if layout.architecture is HUNYUAN_VIDEO:  # whose trainer does the scaling
        latent_CFHW = folder.latent(row, VIDEO_LATENT, generator_of(row), scaled=False)
    else:
        latent_CFHW = folder.latent(row, VIDEO_LATENT)
    tensors = keyed("latents", narrowed(latent_CFHW, layout.dtype, row))
    if layout.architecture is WAN:
        tensors |= _first_frame(folder, row, layout.dtype)
    return layout.architecture.file_bytes(tensors, metadata)


def _first_frame(folder: ExportSource, row: Row, dtype: torch.dtype) -> Tensors:
    """Return what Wan's image-to-video training takes, if the folder has it."""
    tensors: Tensors = {}
    if row.path(IMAGE_LATENT):
        latent_CFHW = folder.latent(row, IMAGE_LATENT)
        mask_CFHW = torch.zeros(_MASK_CHANNELS, *latent_CFHW.shape[1:])
        mask_CFHW[:, 0] = 1
        tensors |= keyed("latents_image", narrowed(torch.cat([mask_CFHW, latent_CFHW]), dtype, row))
    if row.path(IMAGE_EMBED):
        tensors |= keyed("clip", narrowed(folder.load(row, IMAGE_EMBED), torch.float16, row))
    return tensors


def _text_file(folder: ExportSource, row: Row) -> bytes:
    layout = _LAYOUTS[folder.family]
    sequence_SD = narrowed(folder.load(row, PROMPT_EMBED, padded=False), layout.dtype, row)
    if layout.text_key:
        tensors = keyed(layout.text_key, sequence_SD)
    else:
        pooled_D = narrowed(folder.load(row, PROMPT_EXTRAS)["pooled"], layout.dtype, row)
        tensors = hunyuan_text(sequence_SD, pooled_D, layout.max_tokens)
    return layout.architecture.file_bytes(tensors, {"caption1": row.prompt})
