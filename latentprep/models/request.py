"""The model that the user asked for. Each field is the flag of the same name."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_MODEL_ID = "THUDM/CogVideoX-2b"

DtypeName = Literal["float32", "float16", "bfloat16"]


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelRequest:
    model_id: str | None = None
    revision: str | None = None
    family: str | None = None
    vae: str | None = None
    text_encoder1: str | None = None
    text_encoder2: str | None = None
    vae_dtype: DtypeName = "float32"
    text_encoder_dtype: DtypeName = "float32"
    fp8_llm: bool = False
    max_sequence_length: int | None = None
    text_mask: Literal["on", "off"] | None = None
    image_template: bool = False
    use_tiling: bool = False
    use_slicing: bool = False
    whole_clips: bool = False
