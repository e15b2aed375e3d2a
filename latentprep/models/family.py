"""What differs between model families. Claims, batching, resume and writing are shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

DtypeName = Literal["fp32", "fp16", "bf16"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, kw_only=True, slots=True)
class EncodeSettings:
    dtype: DtypeName
    max_sequence_length: int
    use_tiling: bool
    use_slicing: bool


@dataclass(frozen=True, slots=True)
class EncodedText:
    embedding_SD: torch.Tensor  # on the CPU
    num_tokens: int  # before truncation


# Maps RGB in [-1, 1], [B, 3, F, H, W], to the raw mean and log-variance, [B, 2C, f, h, w].
PixelEncoder = Callable[[torch.Tensor], torch.Tensor]
TextEncoder = Callable[[Sequence[str]], list[EncodedText]]


class Model(Protocol):
    """A checkpoint that is identified but not loaded. It is pickled and sent to every rank."""

    @property
    def vae_identity(self) -> str:
        """Changes whenever the same pixels would give another latent."""

    @property
    def text_identity(self) -> str:
        """Changes whenever the same caption would give another embedding."""

    @property
    def caveat(self) -> str | None:
        """What the user must know about these tensors, if anything."""

    def describe(self) -> dict[str, Any]:
        """Return the `model`, `latents` and `text` sections of dataset_info.json."""

    def latent_bytes(self, shape: tuple[int, int, int]) -> int:
        """Return the size of the latent of so many frames, rows and columns of pixels."""

    def embedding_bytes(self) -> int: ...

    def load_vae(self, device: torch.device) -> PixelEncoder: ...

    def load_text_encoder(self, device: torch.device) -> TextEncoder: ...
