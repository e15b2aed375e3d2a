"""The CLIP features of a first or a last frame, on which Wan 2.1 is conditioned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from PIL import Image

from latentprep.core.hashing import digest
from latentprep.models.checkpoint import Memo, Part, only
from latentprep.models.devices import Pixels, kernel_flags
from latentprep.models.encoder import Tensors
from latentprep.models.request import DtypeName
from latentprep.models.weights import Weights, quiet
from latentprep.plan.kinds import Description

if TYPE_CHECKING:
    from latentprep.models.resolve import Resolver


@dataclass(frozen=True, kw_only=True)
class ImageEncoder:
    processor: Part
    weights: Weights
    dtype: DtypeName
    shape: tuple[int, int]  # of a result: tokens, width
    title = "image encoder"

    @classmethod
    def open(cls, resolver: "Resolver", memo: Memo) -> "ImageEncoder | None":
        if not resolver.family.has_image_encoder:
            return None
        weights, config = resolver.weights(None, "image_encoder", memo)
        num_tokens = (config.get("image_size", 224) // config.get("patch_size", 32)) ** 2 + 1
        return cls(
            processor=resolver.base.part("image_processor", only("preprocessor_config.json"), memo),
            weights=weights,
            dtype=resolver.request.text_encoder_dtype,
            shape=(num_tokens, config.get("hidden_size", 768)),
        )

    @property
    def identity(self) -> str:
        return digest("clip vision", self.processor.identity, self.weights.identity, self.dtype)

    def describe(self) -> Description:
        return {"shape": list(self.shape)}

    def load(self, device: torch.device, dtype: torch.dtype) -> Callable[..., list[Tensors]]:
        import transformers

        with quiet():
            processor = transformers.CLIPImageProcessor.from_pretrained(self.processor.fetch())
        network = self.weights.load(transformers.CLIPVisionModel, dtype).to(device)

        @torch.inference_mode()
        def features(clips: Sequence[Pixels]) -> torch.Tensor:
            images = [Image.fromarray(pixels_FHWC[0]) for pixels_FHWC in clips]
            pixels_BCHW = processor(images=images, return_tensors="pt").pixel_values
            # Its keys do not name --tf32, and its one convolution has no time to gain.
            with kernel_flags(device, tf32=False, autotune=False):
                outputs = network(pixels_BCHW.to(device, dtype), output_hidden_states=True)
            return cast(torch.Tensor, outputs.hidden_states[-2].cpu())

        def encode(inputs: Sequence[Pixels | tuple[Pixels, ...]]) -> list[Tensors]:
            """Return the `features` of a frame, [tokens, width], or of n, [n, tokens, width]."""
            groups = [one if isinstance(one, tuple) else (one,) for one in inputs]
            found = features([clip for group in groups for clip in group])
            return [{"features": one.squeeze(0)} for one in found.split(list(map(len, groups)))]

        return encode
