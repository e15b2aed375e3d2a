"""What one rank works with, whichever command it runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

import torch

from latentprep.errors import Rejected
from latentprep.models.text import Encoded, Prompt, TextEncoder
from latentprep.run.hardware import Cores, choose_device, count_cores, share_cores, use_threads
from latentprep.run.networks import Network
from latentprep.run.progress import Stopwatch, show_progress
from latentprep.run.ranks import Ranks
from latentprep.run.tasks import ProbeTask, SourceTask
from latentprep.run.workers import Result, WorkerPool
from latentprep.store.files import in_lists

CAPTIONS_PER_BATCH = 16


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
        return cls(ranks, choose_device(device, ranks.local_rank), cores, decode_timeout)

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
        with Network("text encoder", encoder, self.device, self.stopwatch) as network:
            while batch := self.ranks.claim(queue):
                yield from zip(batch, network([job.prompt for job in batch]), strict=True)
                self.ranks.add(queue, len(batch))
