"""How the VAE is run. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING, Literal

from latentprep.core import values
from latentprep.core.flags import flag

if TYPE_CHECKING:
    from latentprep.models.model import Model

# For each rank. An estimate: some 240 clips of 49x480x720 should repay a minute of compiling.
_PIXELS_THAT_REPAY_COMPILING = 4e9

_flag = partial(flag, group="the VAE's speed and memory")
_BATCH_SIZE = values.Rule(
    f"{values.SIZE.wanted}, or auto", lambda size: size if size == "auto" else values.SIZE(size)
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Tuning:
    batch_size: int | Literal["auto"] | None = _flag(
        _BATCH_SIZE,
        "clips in one VAE call; auto goes by pixels and memory (default: auto on CUDA, else 1)",
    )
    compile: Literal["auto", "on", "off"] = _flag(
        values.one_of(("auto", "on", "off")),
        "use torch.compile; auto does on CUDA, for a job that repays it",
        default="auto",
    )
    stock_encoder: bool = _flag(
        values.SWITCH, "use diffusers' own encoder, which gives the same latents more slowly"
    )
    tf32: Literal["on", "off"] = _flag(
        values.one_of(("on", "off")), "let fp32 convolutions on CUDA use TF32, as torch does", "on"
    )

    def apply(self, model: "Model", device_type: str) -> "Model":
        """Return the model as every rank is to run it. Its identities go into the keys."""
        if model.vae is None:
            return model
        tf32 = self.tf32 == "on" and device_type == "cuda" and model.vae.dtype == "float32"
        return replace(model, vae=replace(model.vae, stock=self.stock_encoder, tf32=tf32))

    def compiles(
        self, device_type: str, workload: Mapping[tuple[int, int, int], int], num_ranks: int
    ) -> bool:
        """`workload` counts the whole job's clips of each shape."""
        if self.compile != "auto":
            return self.compile == "on"
        pixels = sum(prod(shape) * count for shape, count in workload.items()) / num_ranks
        repays = device_type == "cuda" and pixels >= _PIXELS_THAT_REPAY_COMPILING
        return repays and find_spec("triton") is not None
