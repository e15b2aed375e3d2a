"""Put an encoder's inputs into batches of one shape that fit the device."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, Literal, NamedTuple

import torch

from latentprep.media.clips import Shape
from latentprep.plan.keys import Prompt

_MAX_OPEN_BATCHES = 8
_MAX_AUTO_SIZE = 32
# Pixels in a batch, beyond which the device is busy anyway. The CPU's need under 1 GB.
_ENOUGH_PIXELS_ON_CUDA, _ENOUGH_PIXELS_ELSEWHERE = 2**23, 2**17
_BYTES_PER_PIXEL = 6 * 128 * 4  # six activations of 128 channels, in float32


class Member(NamedTuple):
    """One input of a batch."""

    name: str  # for messages
    value: Any  # what the encoder gets
    targets: tuple[Any, ...]  # where each of its results goes
    shape: Shape | None = None  # of the pixels that the encoder sees
    lengths: tuple[int, ...] = ()  # the VAE gives a latent of the first n frames for each n here
    num_jobs: int = 1  # how far it moves the progress bar

    @classmethod
    def of_caption(cls, prompt: Prompt, target: object) -> "Member":
        return cls(f"The caption {prompt[0][:40]!r}", prompt, (target,))


class BatchSizes:
    def __init__(
        self, setting: int | Literal["auto"] | None, device: torch.device, *, may_grow: bool = False
    ) -> None:
        default: int | Literal["auto"] = "auto" if device.type == "cuda" else 1
        self._setting, self._may_grow = setting or default, may_grow
        self._pixels = _ENOUGH_PIXELS_ELSEWHERE
        if self._setting == "auto" and device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            self._pixels = min(_ENOUGH_PIXELS_ON_CUDA, free_bytes // 2 // _BYTES_PER_PIXEL)
        self._lowered: dict[Shape | None, int] = {}

    def of(self, shape: Shape | None) -> int:
        if shape in self._lowered:
            return self._lowered[shape]
        if self._setting != "auto":
            return self._setting
        return max(1, min(_MAX_AUTO_SIZE, self._pixels // prod(shape or ())))

    def grow_to(self, size: int) -> None:
        if self._may_grow and self._setting != "auto":
            self._setting = max(self._setting, size)

    def lower(self, shape: Shape | None, too_many: int) -> None:
        self._lowered[shape] = min(self.of(shape), too_many // 2)


def batch_by_shape(members: Iterable[Member], sizes: BatchSizes) -> Iterator[list[Member]]:
    """Clips come in bucket order, but workers finish out of turn, so a few batches stay open."""
    batches: dict[object, list[Member]] = {}
    for member in members:
        # The arrays must be alike too: a first frame has the `shape` of its padded clip.
        form = member.shape, member.lengths, getattr(member.value, "shape", None)
        batches.setdefault(form, []).append(member)
        if len(batches[form]) >= sizes.of(member.shape):
            yield batches.pop(form)
        elif len(batches) > _MAX_OPEN_BATCHES:
            yield batches.pop(next(iter(batches)))
    yield from batches.values()
