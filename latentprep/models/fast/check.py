"""Choose a VAE's encoder: a fast one, but only once it has matched diffusers' on this machine."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from latentprep.models.devices import is_out_of_memory, kernel_flags
from latentprep.models.family import PLANAR_VAES
from latentprep.models.fast.cogvideox import CogVideoX
from latentprep.models.fast.encoder import Encoder, FastEncoder
from latentprep.models.fast.hunyuan_video import HunyuanVideo
from latentprep.models.fast.kl import Kl
from latentprep.models.fast.layers import Kernels
from latentprep.models.fast.ltx_video import LtxVideo
from latentprep.models.fast.wan import QwenImage, Wan

logger = logging.getLogger(__name__)

Build = Callable[[Any, Kernels], FastEncoder]

FAST_ENCODERS: dict[str, Build] = {
    "AutoencoderKL": Kl,
    "AutoencoderKLCogVideoX": CogVideoX,
    "AutoencoderKLFlux2": Kl,
    "AutoencoderKLHunyuanVideo": HunyuanVideo,
    "AutoencoderKLLTXVideo": LtxVideo,
    "AutoencoderKLQwenImage": QwenImage,
    "AutoencoderKLWan": Wan,
}
# Relative L2. In half precision both encoders round at every layer, each in its own way.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


class Disagreement(Exception):
    """The two encoders give different latents."""


class NoReference(Exception):
    """The stock encoder's result is not finite, so there is nothing to compare with."""


def find_fast_encoder(class_name: str, config: Mapping[str, Any]) -> Build | None:
    # A narrow VAE of stills has no time axis to save on, and gains nothing from Winograd.
    if class_name in PLANAR_VAES and max(config.get("block_out_channels", [64])) < 64:
        return None
    return FAST_ENCODERS.get(class_name)


def proven(
    build: Build, vae: Any, device: torch.device, dtype: torch.dtype, compiled: bool
) -> Encoder:
    """Return the fast encoder if it passes its check. Otherwise warn, and return the stock one."""
    stock = Encoder(vae)
    winograd = device.type == "cpu" and dtype == torch.float32
    for compiling in (True, False) if compiled else (False,):
        try:
            kernels = Kernels(winograd=winograd, compiled=compiling)
            fast = build(vae, kernels)
            compare(fast, stock, device, dtype)
        except NoReference:
            logger.info("The VAE's self-check is not finite in %s, so diffusers encodes.", dtype)
            break
        except Exception as error:  # a new diffusers or torch can break it in any way
            if is_out_of_memory(error):
                raise
            _warn(error, compiling)
        else:
            kernels.release()  # the job's shapes may want other tiles
            return fast
    return stock


@torch.inference_mode()
def compare(fast: FastEncoder, stock: Encoder, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the two agree at each probed length, shared prefixes included."""
    lengths = fast.probe_lengths
    pixels = _probe(max(lengths), *fast.probe_hw).to(device, dtype)
    with kernel_flags(device, tf32=False, autotune=False):
        references = stock.encode_lengths(pixels, lengths)
        if not all(reference.isfinite().all() for reference in references):
            raise NoReference
        results = fast.encode_lengths(pixels, lengths)
    for length, result, reference in zip(lengths, results, references, strict=True):
        if result.shape != reference.shape:
            raise Disagreement(f"its shape is {list(result.shape)}, not {list(reference.shape)}")
        # Apart, since a trained VAE's log-variances dwarf its means.
        for ours, theirs in zip(
            result.float().chunk(2, 1), reference.float().chunk(2, 1), strict=True
        ):
            error = (ours - theirs).norm() / theirs.norm().clamp_min(1e-30)
            if not error <= TOLERANCES[dtype]:
                raise Disagreement(f"it is off by {error:.1e} on a clip of length {length}")


def _probe(frames: int, height: int, width: int) -> Tensor:
    """Return moving colours with some grain, [1, 3, T, H, W] in [-1, 1]."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(1, 3, 4, 4, 4, generator=generator)
    colours = torch.nn.functional.interpolate(coarse, (frames, height, width), mode="trilinear")
    return 1.6 * colours + 0.4 * torch.rand(colours.shape, generator=generator) - 1


def _warn(error: Exception, compiled: bool) -> None:
    cause = str(error).strip().partition("\n")[0]
    if not isinstance(error, Disagreement):
        cause = f"{type(error).__name__}: {cause}"
    way_on = (
        "It is tried without torch.compile, as --compile off would."
        if compiled
        else "The latents come from diffusers' slower one, as with --stock_encoder."
    )
    message = f"The fast encoder failed its self-check ({cause}). {way_on}"
    with warnings.catch_warnings(record=True):  # silent, unless a filter makes it an error
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    logger.warning("%s", message)
