"""What the user asked for. Each field is the flag of the same name."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentprep.core.hashing import fields_for_key
from latentprep.models.request import ModelRequest
from latentprep.models.tuning import Tuning
from latentprep.sources.item import SettingPairs

_MODEL_OPTIONS = (
    "model_id revision family vae text_encoder1 text_encoder2 vae_dtype text_encoder_dtype fp8_llm "
    "max_sequence_length text_mask image_template use_tiling use_slicing"
)
# A node may have its own values for these. The output folder may be mounted under another name.
_OWN_OPTIONS = {
    "output_dir",
    "device",
    "tuning",
    "pin_memory",
    "dataloader_num_workers",
    "num_decode_threads",
    "num_artifact_workers",
    "decode_timeout",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    # What is made. These are recorded in dataset_info.json.
    data_root: Path | None
    dataset_config: list[Path]
    layout: str
    dataset_file: Path | None
    caption_column: str | None
    video_column: str | None
    encoding: str | None
    planning: SettingPairs  # those that were given, of the flags that plan.settings.Settings holds
    seed: int
    model: ModelRequest
    save_latents_and_embeddings: bool
    save_image_latents: bool
    no_save_videos: bool
    # Where and how it is made. These change no tensor beyond rounding.
    output_dir: Path
    text_only: bool  # set by encode_text.py
    shard: tuple[int, int] | None
    fan_out: bool
    device: str
    tuning: Tuning
    pin_memory: bool
    dataloader_num_workers: int | None
    num_decode_threads: int
    num_artifact_workers: int
    decode_timeout: float | None
    dry_run: bool
    strict: bool
    prune: bool
    allow_shrink: bool
    regenerate_cache: bool

    @property
    def uses_model(self) -> bool:
        return self.save_latents_and_embeddings or self.text_only

    def recorded(self) -> dict[str, Any]:
        names = list(self.__dataclass_fields__)
        values = {name: getattr(self, name) for name in names[: names.index("output_dir")]}
        values |= dict(values.pop("planning")) | fields_for_key(values.pop("model"), _MODEL_OPTIONS)
        del values["use_slicing"]  # like the batch size, it changes nothing but rounding
        return dict(json.loads(json.dumps(values, default=str)))  # paths and rates become text

    def shared(self) -> dict[str, Any]:
        """Return the flags that say what the job is, which all its nodes must have alike."""
        left_out = {*_OWN_OPTIONS, "planning", "model"}  # `recorded` spells out the last two
        names = (name for name in self.__dataclass_fields__ if name not in left_out)
        return {name: getattr(self, name) for name in names} | self.recorded()
