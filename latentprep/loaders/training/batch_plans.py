"""Which samples and seeds go into each of one rank's micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from latentprep.core.hashing import digest
from latentprep.loaders.training.corpus import Batch, BatchReader, Corpus, Draw
from latentprep.loaders.training.sampling import Sampling
from latentprep.loaders.training.schedule import Schedule


class Position(NamedTuple):
    """Where the next micro-batch lies in the sequence. It is the same on all ranks."""

    epoch: int = 1
    step: int = 0
    micro_batch: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchPlan:
    """A micro-batch before its tensors are read."""

    draws: Sequence[Draw]
    loss_weights: list[float]
    seeds: list[int]  # for the trainer, and unrelated to those of the draws
    runt_size: int

    def batch(self, read: BatchReader) -> Batch:
        return read(self.draws) | {
            "loss_weights": torch.tensor(self.loss_weights, dtype=torch.float32),
            "seeds": torch.tensor(self.seeds),
            "runt_size": self.runt_size,
        }


class BatchPlans:
    def __init__(self, corpus: Corpus, sampling: Sampling, rank: int) -> None:
        self._corpus, self._sampling, self._rank = corpus, sampling, rank
        self.schedule = Schedule(corpus.table, sampling)
        # Two, since workers read ahead into the next epoch.
        self.epoch = lru_cache(maxsize=2)(self.schedule.epoch)

    def after(self, position: Position) -> Position:
        epoch, step, micro_batch = position
        if micro_batch + 1 < self._sampling.grad_accum_steps:
            return Position(epoch, step, micro_batch + 1)
        if step + 1 < len(self.epoch(epoch)):
            return Position(epoch, step + 1)
        return Position(epoch + 1)

    def starting_at(self, position: Position) -> Iterator[BatchPlan]:
        while True:
            yield self._plan(position)
            position = self.after(position)

    def _plan(self, position: Position) -> BatchPlan:
        sampling, epoch, step = self._sampling, self.epoch(position.epoch), position.step
        size = int(epoch.sizes[step]) // (sampling.world_size * sampling.grad_accum_steps)
        first = (self._rank * sampling.grad_accum_steps + position.micro_batch) * size
        slots = range(first, first + size)
        indices, weights, runt_size = self.schedule.fill(epoch, step, slots)
        draws, seeds = [], []
        for slot, index in zip(slots, indices, strict=True):
            # Seeds follow the slot in the global batch, so any split over ranks gives the same.
            place = [index] if sampling.evaluation else [epoch.number, step, slot]
            key = digest("draw", sampling.seed, place)
            draws.append(
                self._draw(index, seed=int(key[:12], 16), luck=int(key[12:20], 16) / 2**32)
            )
            seeds.append(int(key[20:], 16))
        return BatchPlan(draws=draws, loss_weights=weights, seeds=seeds, runt_size=runt_size)

    def _draw(self, index: int, seed: int, luck: float) -> Draw:
        dropout, augments = self._sampling.caption_dropout, not self._sampling.evaluation
        if dropout is None:
            dropout = float(self._corpus.table.columns["caption_dropout"][index])
        return Draw(
            record=self._corpus.record(index, seed),
            seed=seed,
            augments=augments,
            drops_caption=augments and luck < dropout,
        )
