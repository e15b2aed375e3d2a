"""The one loop of every encoder: claim, decode, batch, encode, write."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from latentprep.core.errors import Rejected, RunError
from latentprep.engine.batching import BatchSizes, Member, batch_by_shape
from latentprep.engine.network import BatchTooLarge, Network, Outcomes
from latentprep.engine.rank import Rank
from latentprep.models.devices import release_memory
from latentprep.models.encoder import Encoder, Tensors
from latentprep.store.files import in_lists

logger = logging.getLogger(__name__)

CAPTIONS_PER_BATCH = 16

Write = Callable[[Any, Tensors | Rejected], None]  # takes one of a member's targets, and its result


def run_stage(
    rank: Rank,
    queue: str,
    encoder: Encoder,
    members: Iterable[Member],
    sizes: BatchSizes,
    write: Write,
) -> None:
    """Do this rank's share of a queue. The encoder is loaded for the first batch, then freed.

    Iterating over `members` is what claims and decodes them.
    """

    def deliver(member: Member, results: list[Tensors | Rejected]) -> None:
        for target, result in zip(member.targets, results, strict=True):
            write(target, result)
        rank.ranks.add(queue, member.num_jobs)

    with Network(encoder, rank.device, rank.stopwatch) as network:
        feeder = Feeder(network, sizes, deliver)
        feeder.run(batch_by_shape(members, sizes), overlap=rank.device.type == "cuda")


def offer_captions(
    rank: Rank, queue: str, members: Iterable[Member], batch_size: int = CAPTIONS_PER_BATCH
) -> None:
    """Give the longest first, so that a batch computes little padding."""
    rank.ranks.offer(queue, in_lists(members, batch_size))


def claim_captions(rank: Rank, queue: str) -> Iterator[Member]:
    while members := rank.ranks.claim(queue):
        yield from members


def run_caption_stage(
    rank: Rank, queue: str, encoder: Encoder, write: Write, batch_size: int = CAPTIONS_PER_BATCH
) -> None:
    sizes = BatchSizes(batch_size, rank.device)
    run_stage(rank, queue, encoder, claim_captions(rank, queue), sizes, write)


class Feeder:
    """Sends batches through a network, and halves those that do not fit."""

    def __init__(
        self,
        network: Network,
        sizes: BatchSizes,
        deliver: Callable[[Member, list[Tensors | Rejected]], None],
    ) -> None:
        self._network, self._sizes, self._deliver = network, sizes, deliver

    def run(self, batches: Iterable[list[Member]], *, overlap: bool) -> None:
        """With `overlap`, a batch is queued before the results of the one before are awaited."""
        queued: list[tuple[list[Member], Outcomes | None]] = []
        for batch in batches:
            queued.append((batch, self._start(batch)))
            self._sizes.grow_to(self._network.wanted_batch_size)
            while len(queued) > overlap:
                self._finish(*queued.pop(0))
        for batch, outcomes in queued:
            self._finish(batch, outcomes)

    def _start(self, batch: list[Member]) -> Outcomes | None:
        if len(batch) > self._sizes.of(batch[0].shape):
            return None
        try:
            return self._network.start([member.value for member in batch], *batch[0].lengths)
        except BatchTooLarge as error:
            self._make_room(batch, error)
            return None

    def _finish(self, batch: list[Member], outcomes: Outcomes | None) -> None:
        try:
            results = outcomes() if outcomes else None
        except BatchTooLarge as error:  # when it is redone in float32
            self._make_room(batch, error)
            results = None
        if results is None:
            release_memory()
            self.run(in_lists(batch, self._sizes.of(batch[0].shape)), overlap=False)
            return
        for member, own in zip(batch, in_lists(results, len(batch[0].targets)), strict=True):
            self._deliver(member, own)

    def _make_room(self, batch: list[Member], error: BatchTooLarge) -> None:
        first = batch[0]
        size = f" of {'x'.join(map(str, first.shape))}" if first.shape else ""
        noun = "sample" if first.shape else "caption"
        if len(batch) == 1:
            for_vae = " Smaller buckets also help, as does --use_tiling, which changes the latents."
            raise RunError(
                f"{first.name}: {error.shortage}, even for this one {noun}{size}. "
                f"{error.remedy}{for_vae if first.lengths else ''}"
            ) from error
        self._sizes.lower(first.shape, len(batch))
        logger.warning(
            "%s, on %d %ss%s. This rank goes on with %d at a time.",
            *(error.shortage, len(batch), noun, size, self._sizes.of(first.shape)),
        )
