"""How the VAE is run. Each field is the flag of the same name. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from latentprep.models.model import Model

# For each rank. An estimate: some 240 clips of 49x480x720 should repay a minute of compiling.
_PIXELS_THAT_REPAY_COMPILING = 4e9


@dataclass(frozen=True, kw_only=True, slots=True)
class Tuning:
    batch_size: int | Literal["auto"] = 1
    compile: Literal["auto", "on", "off"] = "auto"
    stock_encoder: bool = False
    tf32: Literal["on", "off"] = "on"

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
