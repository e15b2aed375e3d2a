"""What one rank works with, whichever command it runs."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Protocol, TypeVar

import torch

from latentprep.core.errors import Rejected
from latentprep.engine.decode_pool import Result, WorkerPool
from latentprep.engine.hardware_warnings import explain_cpu
from latentprep.engine.network import BatchTooLarge, Network
from latentprep.engine.progress import Stopwatch, show_progress
from latentprep.engine.ranks import Ranks
from latentprep.engine.tasks import ProbeTask, SourceTask, decode_good_samples
from latentprep.media.info import Decoder
from latentprep.media.installation import broken_installation, describe_decoders
from latentprep.models.devices import release_memory
from latentprep.models.hardware import (
    Cores,
    choose_device,
    count_cores,
    describe_device,
    share_cores,
    use_threads,
)
from latentprep.models.text import Encoded, Prompt, TextEncoder
from latentprep.store.files import in_lists

logger = logging.getLogger(__name__)

CAPTIONS_PER_BATCH = 16

_SECONDS_FOR_GOOD_SAMPLES = 60


class HasPrompt(Protocol):
    @property
    def prompt(self) -> Prompt: ...


Job = TypeVar("Job", bound=HasPrompt)
Task = TypeVar("Task", ProbeTask, SourceTask)


@dataclass(frozen=True)
class Rank:
    ranks: Ranks
    device: torch.device
    cores: Cores
    decode_timeout: float | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @classmethod
    def start(
        cls,
        ranks: Ranks,
        device: str,
        decode_workers: int | None = None,
        decode_threads: int = 0,
        decode_timeout: float | None = None,
    ) -> "Rank":
        cores = share_cores(count_cores(), ranks.local_world_size, decode_workers, decode_threads)
        use_threads(cores.torch_threads)
        rank = cls(ranks, choose_device(device, ranks.local_rank), cores, decode_timeout)
        if rank.device.type == "cuda" and ":" not in device:
            uuid = torch.cuda.get_device_properties(rank.device).uuid
            if ranks.add(f"ranks on GPU {uuid}", 1) == 2:
                logger.warning(
                    "Several ranks share one GPU, which is slower and needs more memory. Start a "
                    "rank for each GPU."
                )
        return rank

    def introduce(self, model: str, parts: str, requested_device: str) -> None:
        """Say what is about to run, and where. Only the leader should."""
        count = self.ranks.world_size
        where = describe_device(self.device) + (f", as the first of {count} ranks" * (count > 1))
        logger.info("Model: %s. Device: %s. %s", model, where, parts)
        if self.device.type == "cpu" and requested_device == "auto":
            explain_cpu()

    def progress(self, totals: dict[str, int]) -> AbstractContextManager[None]:
        """Show all ranks' progress through these queues. Only the leader should."""
        return show_progress(totals, count_done=lambda queue: self.ranks.add(queue, 0))

    def decoders(
        self,
        work: Callable[[Task], Iterable[Result]],
        queue: str,
        *,
        capacity: int,
        check: Callable[[], None] = lambda: None,
    ) -> WorkerPool[Task, Result]:
        """Return this rank's decode workers, set to do `work` on the tasks of a queue."""

        def check_all() -> None:
            check()
            self.ranks.check()

        return WorkerPool(
            work,
            partial(self.ranks.claim, queue),
            num_workers=self.cores.decode_workers,
            capacity=capacity,
            check=check_all,
            timeout=lambda task: self.decode_timeout or task.default_timeout,
            check_blame=lambda task: _check_decoders_in_a_worker(task.decoder),
        )

    def offer_captions(
        self, queue: str, jobs: Sequence[HasPrompt], batch_size: int = CAPTIONS_PER_BATCH
    ) -> None:
        """Offer batches of similar length, so that little padding is computed."""
        self.offer_sorted(queue, sorted(jobs, key=lambda job: -len(job.prompt[0])), batch_size)

    def offer_sorted(
        self, queue: str, jobs: Iterable[HasPrompt], batch_size: int = CAPTIONS_PER_BATCH
    ) -> None:
        self.ranks.offer(queue, in_lists(jobs, batch_size))

    def encode_captions(
        self, queue: str, encoder: TextEncoder, _job_type: type[Job]
    ) -> Iterator[tuple[Job, Encoded | Rejected]]:
        """Claim batches until none is left. The encoder is loaded for the first, then freed."""
        most = sys.maxsize
        with Network("text encoder", encoder, self.device, self.stopwatch) as network:
            while waiting := self.ranks.claim(queue):
                while batch := waiting[:most]:
                    results = _try_captions(network, [job.prompt for job in batch])
                    if results is None:
                        most = len(batch) // 2
                        release_memory()
                        continue
                    yield from zip(batch, results, strict=True)
                    self.ranks.add(queue, len(batch))
                    del waiting[: len(batch)]


def _try_captions(network: Network, prompts: list[Prompt]) -> list[Encoded | Rejected] | None:
    """Return None if fewer captions may fit."""
    try:
        return network(prompts)
    except BatchTooLarge as error:
        if len(prompts) == 1:
            raise
        logger.warning(
            "%s, on %d captions. This rank goes on with %d at a time.",
            *(error.shortage, len(prompts), len(prompts) // 2),
        )
        return None


@cache
def _check_decoders_in_a_worker(decoder: Decoder) -> None:
    """A library that ends or hangs every worker would take the rank along."""
    pool: WorkerPool[Decoder, Rejected] = WorkerPool(
        decode_good_samples,
        partial(next, iter([decoder]), None),
        num_workers=1,
        capacity=1,
        check=lambda: None,
        timeout=lambda _: _SECONDS_FOR_GOOD_SAMPLES,
    )
    with pool as failures:
        for _, failure in failures:
            cause = str(failure).partition(". ")[0]
            raise broken_installation(describe_decoders(decoder), cause)
