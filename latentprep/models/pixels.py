"""The networks that take pixels: the VAE, and the image encoder of Wan 2.1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from latentprep.hashing import digest
from latentprep.models.checkpoint import Part
from latentprep.models.request import DtypeName
from latentprep.models.weights import Weights, quiet

Pixels = NDArray[np.uint8]  # sRGB, [F, H, W, 3]
Encode = Callable[..., list[dict[str, torch.Tensor]]]  # on the CPU, for each member of a batch


@dataclass(frozen=True, kw_only=True)
class Vae:
    class_name: str
    weights: Weights
    dtype: DtypeName
    tiling: bool
    slicing: bool

    @property
    def identity(self) -> str:
        """Changes whenever the same pixels would give another latent."""
        return digest(self.class_name, self.weights.identity, self.dtype, self.tiling)

    def load(self, device: torch.device, dtype: torch.dtype) -> Encode:
        import diffusers

        vae = self.weights.load(getattr(diffusers, self.class_name), dtype)
        vae.decoder = torch.nn.Identity()  # about half of the weights, and never used
        vae.to(device)
        if self.tiling:
            vae.enable_tiling()
        if self.slicing:
            vae.enable_slicing()
        is_cuda, is_2d = device.type == "cuda", self.class_name == "AutoencoderKL"
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if is_cuda else {}
        for module in vae.modules():
            if is_cuda and isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                module.to(memory_format=layouts[module.weight.ndim])

        @torch.inference_mode()
        def encode(clips: Sequence[Pixels], num_frames: int) -> list[dict[str, torch.Tensor]]:
            """Return raw `moments`, [2C, f, h, w]. Mid grey fills each clip up to `num_frames`."""
            pixels = to_device(clips, device).to(dtype)
            if lacking := num_frames - pixels.shape[2]:
                pixels = torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, lacking))
            pixels = pixels[:, :, 0] if is_2d else pixels
            pixels = pixels.contiguous(
                memory_format=layouts.get(pixels.ndim, torch.contiguous_format)
            )
            moments = vae.encode(pixels).latent_dist.parameters.cpu()
            return [{"moments": one} for one in (moments[:, :, None] if is_2d else moments)]

        return encode


@dataclass(frozen=True, kw_only=True)
class ImageEncoder:
    processor: Part
    weights: Weights
    dtype: DtypeName
    num_values: int  # in one result

    @property
    def identity(self) -> str:
        return digest("clip vision", self.processor.identity, self.weights.identity, self.dtype)

    def load(self, device: torch.device, dtype: torch.dtype) -> Encode:
        import transformers

        with quiet():
            processor = transformers.CLIPImageProcessor.from_pretrained(self.processor.fetch())
        network = self.weights.load(transformers.CLIPVisionModel, dtype).to(device)

        @torch.inference_mode()
        def encode(clips: Sequence[Pixels]) -> list[dict[str, torch.Tensor]]:
            """Return the `features` of each first frame, [tokens, width]."""
            images = [Image.fromarray(pixels_FHWC[0]) for pixels_FHWC in clips]
            pixels_BCHW = processor(images=images, return_tensors="pt").pixel_values
            outputs = network(pixel_values=pixels_BCHW.to(device, dtype), output_hidden_states=True)
            return [{"features": one} for one in outputs.hidden_states[-2].cpu()]

        return encode


def to_device(clips: Sequence[Pixels], device: torch.device) -> torch.Tensor:
    """Turn clips into float32 [B, 3, F, H, W] in [-1, 1]. They travel as uint8."""
    shape = (len(clips), *clips[0].shape)
    pixels_BFHWC = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(clips, out=pixels_BFHWC.numpy())
    pixels_BFHWC = pixels_BFHWC.to(device, non_blocking=device.type == "cuda")
    return pixels_BFHWC.permute(0, 4, 1, 2, 3).float().div_(127.5).sub_(1)
