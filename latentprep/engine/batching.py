"""Put work of one shape into batches that fit the device, and keep the device busy with them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Literal

import torch

from latentprep.core.errors import Rejected, RunError
from latentprep.engine.network import BatchTooLarge, Network, Outcomes, Result
from latentprep.engine.prefixes import Work
from latentprep.media.clips import Shape
from latentprep.models.devices import release_memory

logger = logging.getLogger(__name__)

_MAX_OPEN_BATCHES = 8
_MAX_AUTO_SIZE = 32
# Pixels in a batch, beyond which the device is busy anyway. The CPU's need under 1 GB.
_ENOUGH_PIXELS_ON_CUDA, _ENOUGH_PIXELS_ELSEWHERE = 2**23, 2**17
_BYTES_PER_PIXEL = 6 * 128 * 4  # six activations of 128 channels, in float32


class BatchSizes:
    def __init__(self, setting: int | Literal["auto"], device: torch.device) -> None:
        self._setting = setting
        self._pixels = _ENOUGH_PIXELS_ELSEWHERE
        if setting == "auto" and device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            self._pixels = min(_ENOUGH_PIXELS_ON_CUDA, free_bytes // 2 // _BYTES_PER_PIXEL)
        self._lowered: dict[Shape, int] = {}

    def of(self, shape: Shape) -> int:
        if shape in self._lowered:
            return self._lowered[shape]
        if self._setting != "auto":
            return self._setting
        return max(1, min(_MAX_AUTO_SIZE, self._pixels // prod(shape)))

    def lower(self, shape: Shape, too_many: int) -> None:
        self._lowered[shape] = min(self.of(shape), too_many // 2)


def batch_by_shape(works: Iterable[Work], sizes: BatchSizes) -> Iterator[list[Work]]:
    """Clips come in bucket order, but workers finish out of turn, so a few batches stay open."""
    batches: dict[object, list[Work]] = {}
    for work in works:
        form = work.pixels_FHWC.shape, work.lengths
        batches.setdefault(form, []).append(work)
        if len(batches[form]) >= sizes.of(_shape(work)):
            yield batches.pop(form)
        elif len(batches) > _MAX_OPEN_BATCHES:
            yield batches.pop(next(iter(batches)))
    yield from batches.values()


class Feeder:
    """Sends batches through a network, and halves those that do not fit."""

    def __init__(
        self,
        network: Network,
        sizes: BatchSizes,
        deliver: Callable[[Work, list[Result | Rejected]], None],
    ) -> None:
        self._network, self._sizes, self._deliver = network, sizes, deliver

    def run(self, batches: Iterable[list[Work]], *, overlap: bool) -> None:
        """With `overlap`, a batch is queued before the results of the one before are awaited."""
        queued: list[tuple[list[Work], Outcomes | None]] = []
        for batch in batches:
            queued.append((batch, self._start(batch)))
            while len(queued) > overlap:
                self._finish(*queued.pop(0))
        for batch, outcomes in queued:
            self._finish(batch, outcomes)

    def _start(self, batch: list[Work]) -> Outcomes | None:
        if len(batch) > self._sizes.of(_shape(batch[0])):
            return None
        try:
            return self._network.start([work.pixels_FHWC for work in batch], *batch[0].lengths)
        except BatchTooLarge as error:
            self._make_room(batch, error)
            return None

    def _finish(self, batch: list[Work], outcomes: Outcomes | None) -> None:
        try:
            results = outcomes() if outcomes else None
        except BatchTooLarge as error:  # when it is redone in float32
            self._make_room(batch, error)
            results = None
        if results is None:
            release_memory()
            size = self._sizes.of(_shape(batch[0]))
            self.run((batch[n : n + size] for n in range(0, len(batch), size)), overlap=False)
            return
        count = len(batch[0].keys)
        for number, work in enumerate(batch):
            self._deliver(work, results[number * count : (number + 1) * count])

    def _make_room(self, batch: list[Work], error: BatchTooLarge) -> None:
        shape = _shape(batch[0])
        size = "x".join(map(str, shape))
        if len(batch) == 1:
            for_vae = " Smaller buckets also help, as does --use_tiling, which changes the latents."
            raise RunError(
                f"{batch[0].source}: {error.shortage}, even for this one sample of {size}. "
                f"{error.remedy}{for_vae if batch[0].lengths else ''}"
            ) from error
        self._sizes.lower(shape, len(batch))
        logger.warning(
            "%s, on %d samples of %s. This rank goes on with %d at a time.",
            *(error.shortage, len(batch), size, self._sizes.of(shape)),
        )


def _shape(work: Work) -> Shape:
    _, height, width, _ = work.pixels_FHWC.shape
    return max(work.lengths, default=1), height, width
