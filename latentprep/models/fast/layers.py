"""The layers that the encoders share. They take their weights from diffusers' modules.

A chunk of video is a list of pieces in time, each [B, T, H, W, C]. A clip's first frame is a piece
of its own, as causal padding turns its convolutions into 2D ones.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from latentprep.models.fast.direct import Direct, Triple
from latentprep.models.fast.norms import Norm, Normalise, group_norm
from latentprep.models.fast.scratch import Scratch
from latentprep.models.fast.windows import Border, Windows
from latentprep.models.fast.winograd import Winograd

Pieces = list[Tensor]
Past = dict[object, Tensor] | None  # what each layer carries to the next chunk; None if none comes
Layer = Callable[[Pieces, Past], Pieces]  # may overwrite its input

_MAX_PIECE_FRAMES = 8  # bounds the windows, which are copies


class Kernels:
    """How one encoder's layers compute."""

    def __init__(self, *, winograd: bool, compiled: bool) -> None:
        self._winograd, self._scratch = winograd, Scratch()
        self._winograds: list[Winograd] = []
        self.windows = Windows(self._scratch, compiled)

    def convolution(self, weight_OITHW: Tensor, bias: Tensor | None, stride: Triple) -> Direct:
        if self._winograd and stride == (1, 1, 1) and weight_OITHW.shape[3:] == (3, 3):
            self._winograds.append(Winograd(weight_OITHW, bias, self._scratch))
            return self._winograds[-1]
        return Direct(weight_OITHW, bias, stride)

    def release(self) -> None:
        """Free the memory that only saves time."""
        self._scratch.release()
        for convolution in self._winograds:
            convolution.transformed.clear()


class Conv:
    """A causal convolution, after a normalisation and SiLU if it has a `norm`.

    Before a clip comes its first frame repeated, or zeros.
    """

    def __init__(
        self,
        module: nn.Conv2d | nn.Conv3d,
        kernels: Kernels,
        norm: Norm | None = None,
        *,
        border: Border | None = None,
        zeros_before: bool = False,
    ) -> None:
        weight = module.weight if module.weight.ndim == 5 else module.weight[:, :, None]
        time, height, width = (1, *module.stride)[-3:]
        self._kernels, self._norm, self._zeros_before = kernels, norm, zeros_before
        self._border = border or Border(weight.shape[3] // 2, weight.shape[3] // 2)
        self._overlap = weight.shape[2] - time  # frames that one window shares with the next
        self._convolve = kernels.convolution(weight, module.bias, (time, height, width))

    def __call__(self, pieces: Pieces, past: Past, add_to: Pieces | None = None) -> Pieces:
        normalise = self._norm(pieces) if self._norm else None
        history, results = past.pop(self, None) if past else None, []
        for number, piece in enumerate(pieces):
            convolve = self._convolve
            if self._overlap and history is None:
                if piece.shape[1] == 1:
                    convolve = self._convolve_first
                else:
                    history = self._history_before(piece, normalise)
            window = self._kernels.windows.open(piece, history, normalise, self._border)
            results.append(convolve(window, add_to[number] if add_to else None))
            if self._overlap and (past is not None or number + 1 < len(pieces)):
                history = self._end_of(window, history)
            del window  # or two would be held at once
        if past is not None and history is not None:
            past[self] = history
        return results

    @cached_property
    def _convolve_first(self) -> Direct:
        whole = self._convolve
        taps = whole.weight[:, :, -1:] if self._zeros_before else whole.weight.sum(2, keepdim=True)
        taps = taps.contiguous(memory_format=torch.channels_last_3d)
        return self._kernels.convolution(taps, whole.bias, (1, *whole.stride[1:]))

    def _history_before(self, piece: Tensor, normalise: Normalise | None) -> Tensor:
        first = self._kernels.windows.open(piece[:, :1], None, normalise, self._border)
        history = first.repeat(1, self._overlap, 1, 1, 1)
        return history.zero_() if self._zeros_before else history

    def _end_of(self, window: Tensor, spent: Tensor | None) -> Tensor:
        """Copy out the frames that the next window starts with."""
        if spent is not None:
            return spent.copy_(window[:, -self._overlap :])
        history = window.repeat(1, self._overlap, 1, 1, 1)  # of the first frame
        if self._zeros_before:
            history[:, :-1] = 0
        return history


@dataclass(frozen=True)
class Residual:
    first: Conv
    second: Conv
    shortcut: Layer | None

    def __call__(self, pieces: Pieces, past: Past) -> Pieces:
        hidden = self.first(pieces, past)
        return self.second(hidden, past, self.shortcut(pieces, past) if self.shortcut else pieces)


def attention(module: Any) -> Layer:
    """diffusers' `Attention`, in which a frame sees itself and those before. It needs no mask."""
    norm = group_norm(module.group_norm)

    def attend(pieces: Pieces, _past: Past) -> Pieces:
        x = joined(pieces)
        tokens_BNC = norm([x])(x, out=x.new_empty(x.shape)).flatten(1, 3)
        queries, keys, values = (
            project(tokens_BNC).unflatten(2, (module.heads, -1)).transpose(1, 2)
            for project in (module.to_q, module.to_k, module.to_v)
        )
        area = x.shape[2] * x.shape[3]
        for number, frame in enumerate(x.unbind(1)):
            end = (number + 1) * area
            seen = functional.scaled_dot_product_attention(
                queries[:, :, end - area : end], keys[:, :, :end], values[:, :, :end]
            )
            frame += module.to_out[0](seen.transpose(1, 2).flatten(2)).view_as(frame)
        return list(x.split([piece.shape[1] for piece in pieces], 1))

    return attend


def channels_first(module: Callable[[Tensor], Tensor]) -> Layer:
    """Run one of diffusers' modules on each piece."""
    return lambda pieces, _past: [
        module(piece.movedim(4, 1)).movedim(1, 4).contiguous() for piece in pieces
    ]


def chain(layers: Iterable[Layer]) -> Layer:
    steps = list(layers)

    def run(pieces: Pieces, past: Past) -> Pieces:
        for step in steps:
            pieces = step(pieces, past)
        return pieces

    return run


def first_and_rest(x_BTHWC: Tensor) -> Pieces:
    return list(x_BTHWC.tensor_split(list(range(1, x_BTHWC.shape[1], _MAX_PIECE_FRAMES)), 1))


def recut(pieces: Pieces, _past: Past) -> Pieces:
    """Make the pieces of a whole clip long again, after a stride in time."""
    return first_and_rest(joined(pieces))


def joined(pieces: Pieces) -> Tensor:
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
