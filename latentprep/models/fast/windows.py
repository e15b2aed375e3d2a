"""A convolution's window: its input normalised, activated, padded and put after earlier frames."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from latentprep.models.fast.norms import Normalise
from latentprep.models.fast.scratch import Scratch

# Sizes are symbolic, so graphs differ only by channel count and by which sizes are 1.
MAX_GRAPHS = 48


@dataclass(frozen=True)
class Border:
    """The padding of height and of width."""

    before: int
    after: int
    mode: Literal["constant", "replicate"] = "constant"


class Windows:
    def __init__(self, scratch: Scratch, compiled: bool) -> None:
        self._scratch = scratch
        self._fused = torch.compile(_compose, dynamic=True) if compiled else None

    def open(
        self, x_BTHWC: Tensor, history: Tensor | None, normalise: Normalise | None, border: Border
    ) -> Tensor:
        """Return a window that lasts until the next. `history` is the end of an earlier one."""
        if history is None and normalise is None and border.before == border.after == 0:
            return x_BTHWC
        if self._fused is None or normalise is None:
            return self._fill(x_BTHWC, history, normalise, border)
        torch._dynamo.mark_static(x_BTHWC, 4)
        with (
            torch._dynamo.config.patch(cache_size_limit=MAX_GRAPHS),
            # Or sizes that happen to be equal would be compiled as one.
            torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return self._fused(x_BTHWC, history, normalise, border)

    def _fill(
        self, x: Tensor, history: Tensor | None, normalise: Normalise | None, border: Border
    ) -> Tensor:
        """Do what `_compose` does, with no tensor between the input and the window."""
        batch, length, height, width, channels = x.shape
        earlier = 0 if history is None else history.shape[1]
        start, margin = border.before, border.before + border.after
        shape = batch, earlier + length, height + margin, width + margin, channels
        window = self._scratch.take("window", shape, x)
        if history is not None:
            window[:, :earlier] = history
        frames = window[:, earlier:]
        inside = frames[:, :, start : start + height, start : start + width]
        if normalise is None:
            inside.copy_(x)
        else:
            normalise(x, out=inside)
            functional.silu(frames, inplace=True)  # borders too, as whole frames are contiguous
        for lines, end in ((frames, start + height), (frames.transpose(2, 3), start + width)):
            replicate = border.mode == "replicate"
            lines[:, :, :start] = lines[:, :, start : start + 1] if replicate else 0
            lines[:, :, end:] = lines[:, :, end - 1 : end] if replicate else 0
        return window


def _compose(x: Tensor, history: Tensor | None, normalise: Normalise, border: Border) -> Tensor:
    padding = (0, 0, *(border.before, border.after) * 2)
    frames = functional.pad(functional.silu(normalise(x)).to(x.dtype), padding, border.mode)
    return (frames if history is None else torch.cat([history, frames], 1)).contiguous()
