"""Load a sample's cached tensors by its stem, as cogvideox-factory's trainers do."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from latentprep.core.hashing import Stamp, stamp_of
from latentprep.core.marker import INFO_FILE
from latentprep.loaders.archive import load_saved
from latentprep.media.clips import Shape


def load_cached(video_path: Path, folder: str, *, lazily: bool = False) -> torch.Tensor:
    """Load `<root>/<folder>/<name>.pt` for `<root>/videos/<name>.mp4`."""
    root, name = _split(video_path)
    path = root / folder / f"{name}.pt"
    try:
        tensor: torch.Tensor = load_saved(path, lazily=lazily)
    except FileNotFoundError as error:
        flags = "--save_latents_and_embeddings"
        flags += " and --save_image_latents" if folder == "image_latents" else ""
        raise FileNotFoundError(
            f"{path}: no such file. load_tensors needs the output folder of a run with {flags}."
        ) from error
    return tensor


def load_text(video_path: Path) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Return the embedding with its padding restored, and any further item keys of its family."""
    text = _section(_split(video_path)[0], "text")
    embedding_SD = load_cached(video_path, "prompt_embeds")
    lacking = 0 if text.get("padding_stored", True) else text["max_tokens"] - len(embedding_SD)
    stored: Any = load_cached(video_path, "prompt_extras") if text.get("has_extras") else {}
    extras = {}
    if "attention_mask" in stored:
        extras["prompt_attention_mask"] = pad(stored["attention_mask"], (0, lacking))
    if "pooled" in stored:
        extras["pooled_prompt"] = stored["pooled"]
    return pad(embedding_SD, (0, 0, 0, lacking)), extras


def pixel_shape(video_path: Path, moments_CFHW: torch.Tensor) -> Shape:
    """Return the frames, height and width that a latent decodes to."""
    root, _ = _split(video_path)
    latents = _section(root, "latents")
    in_space, in_time = latents.get("spatial_stride", 8), latents.get("temporal_stride", 4)
    _, frames, height, width = moments_CFHW.shape
    num_frames = (frames - 1) * in_time + 1
    if frames % 2 == 0 and _section(root, "model").get("family", "cogvideox") == "cogvideox":
        num_frames = frames * in_time
    return num_frames, height * in_space, width * in_space


def _split(video_path: Path) -> tuple[Path, str]:
    """Return the root, and the stem with the subfolder that --fan_out lists before it."""
    stem, above = video_path.name.partition(".")[0], video_path.parent.parent
    if above.name in ("videos", "images") and video_path.parent.name == stem[-2:]:
        return above.parent, f"{video_path.parent.name}/{stem}"
    return above, stem


def _section(root: Path, name: str) -> dict[str, Any]:
    """Read part of dataset_info.json. A folder that cogvideox-factory wrote has none."""
    file = root / INFO_FILE
    return (_parse(file, stamp_of(file)).get(name) or {}) if file.is_file() else {}


@lru_cache(maxsize=16)
def _parse(file: Path, _: Stamp) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))
