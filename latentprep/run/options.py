"""What the user asked for. Each field is the flag of the same name."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latentprep.media.info import DecoderChoice
    from latentprep.models.family import DtypeName


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    # What is made. These are recorded in dataset_info.json.
    data_root: Path
    dataset_file: Path | None
    caption_column: str | None
    video_column: str | None
    encoding: str | None
    id_token: str | None
    height_buckets: list[int]
    width_buckets: list[int]
    frame_buckets: list[int]
    max_num_frames: int
    video_reshape_mode: str | None
    random_flip: float | None
    seed: int
    decoder: "DecoderChoice"
    model_id: str
    dtype: "DtypeName"
    max_sequence_length: int
    use_tiling: bool
    save_latents_and_embeddings: bool
    save_image_latents: bool
    no_save_videos: bool
    target_fps: Fraction
    # How it is made. These leave the result as it is.
    output_dir: Path
    device: str
    batch_size: int
    use_slicing: bool
    pin_memory: bool
    dataloader_num_workers: int | None
    num_decode_threads: int
    num_artifact_workers: int
    strict: bool
    prune: bool
    allow_shrink: bool
    regenerate_cache: bool

    def recorded(self) -> dict[str, Any]:
        names = list(self.__dataclass_fields__)
        values = {name: getattr(self, name) for name in names[: names.index("output_dir")]}
        return {k: str(v) if isinstance(v, Path | Fraction) else v for k, v in values.items()}
