"""The ordinary convolution, on channels-last frames that are already padded."""

import torch
from torch import Tensor
from torch.nn import functional

Triple = tuple[int, int, int]  # time, height, width


class Direct:
    def __init__(self, weight_OITHW: Tensor, bias: Tensor | None, stride: Triple) -> None:
        self.weight, self.bias, self.stride = weight_OITHW, bias, stride

    def __call__(self, window_BTHWC: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Return the result, [B, t, h, w, O], or add it to `add_to` and return that."""
        if self.weight.shape[2] == 1:
            frames = window_BTHWC.flatten(0, 1).movedim(3, 1)
            weight = self.weight[:, :, 0].contiguous(memory_format=torch.channels_last)
            out = functional.conv2d(frames, weight, self.bias, self.stride[1:])
            out = out.movedim(1, 3).unflatten(0, window_BTHWC.shape[:2])
        else:
            out = self._conv3d(window_BTHWC.movedim(4, 1)).movedim(1, 4)
        return out.contiguous() if add_to is None else add_to.add_(out)

    def _conv3d(self, x_BCTHW: Tensor) -> Tensor:
        if (
            x_BCTHW.is_cpu
            and x_BCTHW.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
        ):
            # For one clip of few channels, conv3d would unfold it into 27 copies instead.
            return torch.mkldnn_convolution(
                x_BCTHW, self.weight, self.bias, (0, 0, 0), self.stride, (1, 1, 1), 1
            )
        return functional.conv3d(x_BCTHW, self.weight, self.bias, self.stride)
