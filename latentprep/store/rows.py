"""A sample's row in data.jsonl, and the names of its files."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from latentprep.hashing import digest
from latentprep.plan.sample import MIRRORED, File, Kind, Sample, pixel_key, tag_order

Row = dict[str, Any]

SUFFIXES: dict[Kind, str] = {
    "prompt_embed": ".pt",
    "image": ".png",
    "image_latent": ".pt",
    "video": ".mp4",
    "video_latent": ".pt",
}
# Apart from the plain folders, in which a trainer may take every file for a sample.
_VARIANTS_FOLDER = "variants"


@dataclass(frozen=True, slots=True)
class Entry:
    """A sample under its stem."""

    stem: str
    sample: Sample
    files: tuple[File, ...]

    def keys_by_path(self) -> dict[str, str]:
        return {self._path(file): file.key for file in self.files}

    def texts_by_path(self) -> dict[str, str]:
        return {
            f"prompts/{self.stem}.txt": self.sample.caption,
            f"videos/{self.stem}.txt": json.dumps(self._shape()),
        }

    def row(self, prompt_tokens: int | None) -> Row:
        sample, clip = self.sample, self.sample.clip
        paths = {(file.variant, file.kind): self._path(file) for file in self.files}
        mirrored = {kind: paths.get((MIRRORED, kind)) for kind in ("video_latent", "image_latent")}
        flip_chance = sample.settings.flip_chance
        return {
            "id": self.stem,
            "source": sample.item.source,
            "dataset": sample.item.dataset,
            "prompt": sample.caption,
            "prompt_tokens": prompt_tokens,
            **{kind: paths.get(("", kind)) for kind in SUFFIXES},
            "metadata": {**self._shape(), "fps": clip.fps and float(clip.fps)},
            "variants": {
                "tag_orders": [
                    {"prompt": caption, "prompt_embed": paths.get((tag_order(n), "prompt_embed"))}
                    for n, caption in enumerate(sample.shuffled_captions, 1)
                ],
                MIRRORED: mirrored if mirrored["video_latent"] else None,
            },
            "training": dict(sample.item.training)
            | ({"flip_chance": flip_chance} if flip_chance else {}),
            "origin": {
                "sha256": sample.source.sha256,
                "kind": sample.source.info.kind,
                "decoder": sample.decoder,
                "size_hw": sample.source.info.size_hw,
                "start": clip.start,
                "frames": clip.frames,
                "resized_hw": clip.resized_hw,
                "resampling": clip.resampling,
                "crop_yx": clip.crop_yx,
                "flip": clip.flip,
            },
        }

    def _path(self, file: File) -> str:
        folder = f"{_VARIANTS_FOLDER}/{file.variant}/" if file.variant else ""
        return f"{folder}{file.kind}s/{self.stem}{SUFFIXES[file.kind]}"

    def _shape(self) -> dict[str, int]:
        return dict(zip(("num_frames", "height", "width"), self.sample.clip.shape, strict=True))


def name_samples(samples: Iterable[tuple[Sample, tuple[File, ...]]]) -> Iterator[Entry]:
    """Give each sample a stem that covers all its files, so that a name never changes content."""
    seen: Counter[str] = Counter()
    for sample, files in samples:
        readable = _readable_part(sample.item.source)
        pixels = pixel_key(sample.source, sample.clip, sample.decoder)
        keys = [(file.variant, file.kind, file.key) for file in files]
        # Folded, since some file systems take A and a for one name.
        content = digest(readable.casefold(), sample.item.dataset, pixels, sample.caption, keys)
        seen[content] += 1
        yield Entry(f"{readable}-{digest(content, seen[content])[:16]}", sample, files)


def empty_caption_path(key: str) -> str:
    return f"{_VARIANTS_FOLDER}/empty_caption-{key[:16]}.pt"


def named_paths(row: Row) -> list[str]:
    variants = row.get("variants", {})
    holders = (row, *variants.get("tag_orders", ()), variants.get(MIRRORED) or {})
    return [holder[kind] for holder in holders for kind in SUFFIXES if holder.get(kind)]


def _readable_part(name: str) -> str:
    stem = unicodedata.normalize("NFC", PurePosixPath(name.replace("\\", "/")).stem)
    return re.sub(r"[^\w-]+", "_", stem).strip("_-")[:40] or "sample"
