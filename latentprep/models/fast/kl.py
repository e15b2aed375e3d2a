"""The encoder of `AutoencoderKL`, which the families of stills use."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from latentprep.models.fast.encoder import FastEncoder
from latentprep.models.fast.layers import Conv, Kernels, Layer, Residual, attention, chain
from latentprep.models.fast.norms import group_norm
from latentprep.models.fast.windows import Border


class Kl(FastEncoder):
    def __init__(self, vae: Any, kernels: Kernels) -> None:
        super().__init__(vae, kernels, self._encode_stills)
        self._network = chain(_layers(vae.encoder, kernels))

    def _encode_stills(self, pixels_BCHW: Tensor) -> Tensor:
        (out,) = self._network([pixels_BCHW.movedim(1, 3)[:, None]], None)
        return out[:, 0].movedim(3, 1)


def _layers(encoder: Any, kernels: Kernels) -> Iterator[Layer]:
    def residual(resnet: Any) -> Residual:
        return Residual(
            Conv(resnet.conv1, kernels, group_norm(resnet.norm1)),
            Conv(resnet.conv2, kernels, group_norm(resnet.norm2)),
            resnet.conv_shortcut and Conv(resnet.conv_shortcut, kernels),
        )

    yield Conv(encoder.conv_in, kernels)
    for block in encoder.down_blocks:
        yield from map(residual, block.resnets)
        for downsampler in block.downsamplers or ():
            yield Conv(downsampler.conv, kernels, border=Border(0, 1))
    first, second = encoder.mid_block.resnets
    yield residual(first)
    yield from map(attention, filter(None, encoder.mid_block.attentions))
    yield residual(second)
    yield Conv(encoder.conv_out, kernels, group_norm(encoder.conv_norm_out))
