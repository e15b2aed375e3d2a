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
    from latentprep.models.pixels import Vae

# For each rank, by estimates for an H100. A clip of 49x480x720 has 17 million pixels.
_PIXELS_THAT_REPAY_TRIALS = 2e9  # some 20 s, to compile Triton's kernels and to check and time them
_PIXELS_THAT_REPAY_COMPILING = 3e10  # a minute of torch.compile, twice over
# Triton's kernels will probably win, so that minute must be a small part of the job.
_PIXELS_THAT_EXCUSE_COMPILING = 3e11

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
    kernels: Literal["auto", "torch", "triton"] = _flag(
        values.one_of(("auto", "torch", "triton")),
        "what runs the fast encoder; on CUDA, in a job that repays it, auto times both",
        default="auto",
    )
    stock_encoder: bool = _flag(
        values.SWITCH, "use diffusers' own encoder, which gives the same latents more slowly"
    )
    tf32: Literal["on", "off"] = _flag(
        values.one_of(("on", "off")), "let fp32 convolutions on CUDA use TF32, as torch does", "on"
    )

    def conflict(self) -> str | None:
        """Name two flags that contradict each other, if any do."""
        if self.stock_encoder and self.compile == "on":
            return "--compile on has no meaning with --stock_encoder"
        if self.stock_encoder and self.kernels != "auto":
            return f"--kernels {self.kernels} has no meaning with --stock_encoder"
        if self.kernels == "triton" and self.compile == "on":
            return "--compile on has no meaning with --kernels triton"
        return None

    def apply(self, model: "Model", device_type: str) -> "Model":
        """Return the model as every rank is to run it. Its identities go into the keys."""
        if model.vae is None:
            return model
        tf32 = self.tf32 == "on" and device_type == "cuda" and model.vae.runs_in_float32
        vae = replace(model.vae, stock=self.stock_encoder, kernels=self.kernels, tf32=tf32)
        return replace(model, vae=vae)

    def for_workload(
        self,
        vae: "Vae",
        device_type: str,
        workload: Mapping[tuple[int, int, int], int],
        num_ranks: int,
    ) -> "Vae":
        """Turn on what the job's length repays. `workload` counts its clips of each shape."""
        pixels = sum(prod(shape) * count for shape, count in workload.items()) / num_ranks
        if device_type != "cuda":
            return replace(vae, compile=self.compile == "on")
        compiles = self.compile == "on"
        uses_torch = self.kernels != "triton" and not self.stock_encoder
        if self.compile == "auto" and uses_torch and find_spec("triton"):
            alone = self.kernels == "torch"
            compiles = pixels >= (
                _PIXELS_THAT_REPAY_COMPILING if alone else _PIXELS_THAT_EXCUSE_COMPILING
            )
        return replace(vae, compile=compiles, is_long_job=pixels >= _PIXELS_THAT_REPAY_TRIALS)
