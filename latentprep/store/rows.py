"""A sample's row in data.jsonl, and the names of its files."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from latentprep.core.hashing import digest
from latentprep.core.systems import real_path
from latentprep.plan.sample import (
    MIRRORED,
    TEXT_KINDS,
    File,
    Kind,
    Outputs,
    Sample,
    pixel_files,
    tag_order,
    text_files,
)
from latentprep.sources.item import Item
from latentprep.store.files import stays_inside

Row = dict[str, Any]

_SHAPE_FIELDS = ("num_frames", "height", "width")
# A row's fields that name files, with their folders and suffixes.
_PLACES: dict[Kind, tuple[str, str]] = {
    "prompt_embed": ("prompt_embeds", ".pt"),
    "prompt_extras": ("prompt_extras", ".pt"),
    "image": ("images", ".png"),
    "image_latent": ("image_latents", ".pt"),
    "image_embed": ("image_embeds", ".pt"),
    "video": ("videos", ".mp4"),
    "video_latent": ("video_latents", ".pt"),
}
_MIRRORED_KINDS: tuple[Kind, ...] = ("video_latent", "image_latent", "image_embed")
# Apart from the plain folders, in which a trainer may take every file for a sample.
_VARIANTS_FOLDER = "variants"
_ORIGIN_IN_STEM = "sha256 kind decoder size_hw start frames resized_hw resampling crop_yx flip"


class RelativePaths:
    """Gives the way from an output folder to a file."""

    def __init__(self, root: Path) -> None:
        start = real_path(root)

        @lru_cache(maxsize=4096)
        def to_folder(folder: str) -> str:
            end = real_path(folder)
            is_reachable = end.anchor == start.anchor  # Windows has no way between drives
            return (Path(os.path.relpath(end, start)) if is_reachable else end).as_posix()

        self._to_folder = to_folder

    def __call__(self, file: Path) -> str:
        folder, name = os.path.split(file)
        return f"{self._to_folder(folder)}/{name}"


@dataclass(frozen=True, kw_only=True, slots=True)
class Draft:
    """A row before it has a stem. Without `origin`, it is a row of text alone."""

    item: Item
    captions: tuple[str, ...]  # its own, then its tag orders
    files: tuple[File, ...]
    metadata: Row | None = None
    origin: Row | None = None
    flip_chance: float = 0.0

    @classmethod
    def of(cls, sample: Sample, outputs: Outputs, relative: "RelativePaths") -> "Draft":
        clip, info = sample.clip, sample.source.info
        captions = (sample.caption, *sample.shuffled_captions)
        metadata: Row = dict(zip(_SHAPE_FIELDS, clip.shape, strict=True))
        metadata["fps"] = clip.fps and float(clip.fps)
        if sample.settings.geometry.conditions_on_size:
            top, left = clip.crop_yx
            if clip.flip:  # as if the picture had been mirrored before it was cropped
                left = clip.resized_hw[1] - clip.size_hw[1] - left
            metadata |= {"original_size": info.size_hw, "crop_top_left": (top, left)}
        return cls(
            item=sample.item,
            captions=captions,
            files=(
                *text_files(captions, info.kind == "still", outputs),
                *pixel_files(sample, outputs),
            ),
            metadata=metadata,
            origin={
                "path": relative(sample.source.location.path),
                "sha256": sample.source.sha256,
                "kind": info.kind,
                "decoder": sample.decoder,
                "size_hw": info.size_hw,
                "start": clip.start,
                "frames": clip.frames,
                "resized_hw": clip.resized_hw,
                "resampling": clip.resampling,
                "crop_yx": clip.crop_yx,
                "flip": clip.flip,
            },
            flip_chance=sample.settings.flip_chance,
        )


@dataclass(frozen=True, slots=True)
class Entry:
    """A draft under its stem."""

    stem: str
    draft: Draft
    fan_out: bool

    def keys_by_path(self) -> dict[str, str]:
        return {self._path(file): file.key for file in self.draft.files}

    def row(self) -> Row:
        """Return the row, without the two fields that only the finished files can tell."""
        draft = self.draft
        paths = {(file.variant, file.kind): self._path(file) for file in draft.files}

        def fields(variant: str, kinds: Iterable[Kind]) -> Row:
            return {kind: paths.get((variant, kind)) for kind in kinds}

        mirrored = fields(MIRRORED, _MIRRORED_KINDS)
        flips = {"flip_chance": draft.flip_chance} if draft.flip_chance else {}
        return {
            "id": self.stem,
            "source": draft.item.source,
            "dataset": draft.item.dataset,
            "prompt": draft.captions[0],
            "prompt_tokens": None,
            **fields("", _PLACES),
            "metadata": draft.metadata,
            "variants": {
                "tag_orders": [
                    {"prompt": caption, **fields(tag_order(number), TEXT_KINDS)}
                    for number, caption in enumerate(draft.captions[1:], 1)
                ],
                MIRRORED: mirrored if mirrored["video_latent"] else None,
            },
            "training": dict(draft.item.training) | flips,
            "origin": draft.origin,
            "statistics": None,
        }

    def _path(self, file: File) -> str:
        above = f"{_VARIANTS_FOLDER}/{file.variant}/" if file.variant else ""
        folder, suffix = _PLACES[file.kind]
        return f"{above}{folder}/{_under_stem(self.stem, self.fan_out)}{suffix}"


class Namer:
    """Gives each row a stem that covers all its files, so that a name never changes content."""

    def __init__(self, *, fan_out: bool) -> None:
        self._fan_out = fan_out
        self._seen: Counter[int] = Counter()

    def __call__(self, draft: Draft) -> Entry:
        item = draft.item
        keys = sorted((file.variant, file.kind, file.key) for file in draft.files)
        origin = draft.origin and {
            "path": None,  # so that the folder can move
            **{name: draft.origin[name] for name in _ORIGIN_IN_STEM.split()},
        }
        content = digest(item.source, item.dataset, origin, draft.captions, keys)[:16]
        self._seen[number := int(content, 16)] += 1
        if self._seen[number] > 1:  # listed twice
            content = digest(content, self._seen[number])[:16]
        return Entry(f"{_readable_part(item.source)}-{content}", draft, self._fan_out)


def texts_of(row: Row, fan_out: bool) -> dict[str, str]:
    """Return the small text files that go with a row, by their paths."""
    name = _under_stem(row["id"], fan_out)
    texts = {f"prompts/{name}.txt": row["prompt"]}
    if metadata := row["metadata"]:
        texts[f"videos/{name}.txt"] = json.dumps({n: metadata[n] for n in _SHAPE_FIELDS})
    return texts


def listed_path(row: Row, fan_out: bool) -> str:
    """Return a row's line in videos.txt. Trainers find the tensors by it, saved or not."""
    name = _under_stem(row["id"], fan_out)
    is_still = (row["origin"] or {}).get("kind") == "still"
    return f"images/{name}.png" if is_still else f"videos/{name}.mp4"


def _under_stem(stem: str, fan_out: bool) -> str:
    return f"{stem[-2:]}/{stem}" if fan_out else stem  # a stem ends in a hash


def empty_caption_path(file: File) -> str:
    return f"{_VARIANTS_FOLDER}/empty_{file.kind}-{file.key[:16]}.pt"


def named_files(row: Row) -> list[tuple[Kind, str, str]]:
    """Return the kind, variant and path of each file that a row names."""
    variants = row.get("variants") or {}
    holders = {"": row, MIRRORED: variants.get(MIRRORED) or {}}
    holders |= {tag_order(n): order for n, order in enumerate(variants.get("tag_orders", ()), 1)}
    return [
        (kind, variant, holder[kind])
        for variant, holder in holders.items()
        for kind in _PLACES
        if holder.get(kind)
    ]


def check_names(row: Row) -> None:
    """Raise `ValueError` if a row could make us read or write outside its folder."""
    stem = row["id"]
    if not stays_inside(stem) or "/" in stem or stem.endswith("."):
        raise ValueError(f"its id {stem!r} is not a plain name")
    for kind, _, path in named_files(row):
        if not stays_inside(path):
            raise ValueError(f"its {kind} {path!r} is not inside the folder")


def empty_caption_files(info: Row) -> list[tuple[Kind, str]]:
    """Return the kind and path of each file that dataset_info.json names."""
    return [(kind, path) for kind in TEXT_KINDS if (path := info.get(f"empty_{kind}"))]


def _readable_part(name: str) -> str:
    stem = unicodedata.normalize("NFC", PurePosixPath(name.replace("\\", "/")).stem)
    return re.sub(r"[^\w-]+", "_", stem).strip("_-")[:40] or "sample"
