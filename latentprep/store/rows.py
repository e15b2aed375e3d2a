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
from latentprep.plan.clip import sampled_fps
from latentprep.plan.sample import Keys, Sample, pixel_key

Row = dict[str, Any]

# A row's fields that name files: their folder and suffix.
FILE_FIELDS = {
    "prompt_embed": ("prompt_embeds", ".pt"),
    "image": ("images", ".png"),
    "image_latent": ("image_latents", ".pt"),
    "video": ("videos", ".mp4"),
    "video_latent": ("video_latents", ".pt"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    """A sample under its stem."""

    stem: str
    sample: Sample
    keys: Keys

    def keys_by_path(self) -> dict[str, str]:
        return {self._path(field): key for field, key in self.keys.by_field().items()}

    def texts_by_path(self) -> dict[str, str]:
        return {
            f"prompts/{self.stem}.txt": self.sample.caption,
            f"videos/{self.stem}.txt": json.dumps(self._shape()),
        }

    def row(self, prompt_tokens: int | None) -> Row:
        sample, clip, keys = self.sample, self.sample.clip, self.keys.by_field()
        fps = sampled_fps(sample.source.info, clip)
        return {
            "id": self.stem,
            "source": sample.name,
            "prompt": sample.caption,
            "prompt_tokens": prompt_tokens,
            **{field: self._path(field) if field in keys else None for field in FILE_FIELDS},
            "metadata": {**self._shape(), "fps": fps and float(fps)},
            "origin": {
                "sha256": sample.source.sha256,
                "kind": sample.source.info.kind,
                "decoder": sample.decoder,
                "size_hw": sample.source.info.size_hw,
                "frames": clip.frames,
                "resized_hw": clip.resized_hw,
                "resampling": clip.resampling,
                "crop_yx": clip.crop_yx,
                "flip": clip.flip,
            },
        }

    def _path(self, field: str) -> str:
        folder, suffix = FILE_FIELDS[field]
        return f"{folder}/{self.stem}{suffix}"

    def _shape(self) -> dict[str, int]:
        return dict(zip(("num_frames", "height", "width"), self.sample.clip.shape, strict=True))


def name_samples(samples: Iterable[tuple[Sample, Keys]]) -> Iterator[Entry]:
    """Give each sample a stem that covers all its files, so that a name never changes content."""
    seen: Counter[str] = Counter()
    for sample, keys in samples:
        readable = _readable_part(sample.name)
        pixels = pixel_key(sample.source, sample.clip, sample.decoder)
        # Folded, since some file systems take A and a for one name.
        content = digest(readable.casefold(), pixels, sample.caption, keys.by_field())
        seen[content] += 1
        yield Entry(f"{readable}-{digest(content, seen[content])[:16]}", sample, keys)


def named_paths(row: Row) -> list[str]:
    return [row[field] for field in FILE_FIELDS if row.get(field)]


def _readable_part(name: str) -> str:
    stem = unicodedata.normalize("NFC", PurePosixPath(name.replace("\\", "/")).stem)
    return re.sub(r"[^\w-]+", "_", stem).strip("_-")[:40] or "sample"
