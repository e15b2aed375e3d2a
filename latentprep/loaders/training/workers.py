"""Read jobs ahead of the trainer, and hand out their batches in order."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from latentprep.core.errors import Rejected
from latentprep.loaders.training.corpus import Batch, Corpus, Reader
from latentprep.loaders.training.jobs import Job

_JOBS_AHEAD = 2  # for each worker, as in a DataLoader


def read_jobs(corpus: Corpus, jobs: Iterator[Job], num_workers: int) -> Iterator[Batch]:
    """The workers stop when the returned iterator is let go."""
    if num_workers and corpus.needs_processes:
        return _in_processes(corpus.read, jobs, num_workers)

    def read(job: Job) -> Batch:
        return _pinned(job.batch(corpus.read))

    return _in_threads(read, jobs, num_workers) if num_workers else map(read, jobs)


def _pinned(batch: Batch) -> Batch:
    if not torch.cuda.is_available():
        return batch
    return {key: one.pin_memory() if torch.is_tensor(one) else one for key, one in batch.items()}


def _in_threads(read: Callable[[Job], Batch], jobs: Iterator[Job], count: int) -> Iterator[Batch]:
    """Passing a batch between processes costs several times as much as reading it from a cache."""
    torch.get_num_threads()  # settles this thread's count, which would otherwise follow theirs
    device = torch.cuda.current_device() if torch.cuda.is_available() else None
    pool = ThreadPoolExecutor(count, "TrainingLoader", _start_thread, (device,))
    try:
        ahead = deque(pool.submit(read, job) for job in islice(jobs, _JOBS_AHEAD * count))
        for job in jobs:
            ahead.append(pool.submit(read, job))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # the collector may run this in a worker


def _start_thread(device: int | None) -> None:
    """Do as the thread that pins a DataLoader's batches."""
    torch.set_num_threads(1)
    if device is not None:
        torch.cuda.set_device(device)  # or else pinning would open a context on the first GPU


def _in_processes(read: Reader, jobs: Iterator[Job], count: int) -> Iterator[Batch]:
    loader = DataLoader(
        _Process(read),
        batch_size=None,
        sampler=jobs,
        collate_fn=_as_it_is,
        num_workers=count,
        pin_memory=torch.cuda.is_available(),
        generator=torch.Generator(),  # or else starting would draw from the trainer's
    )
    return map(_raise_if_failed, loader)


@dataclass(frozen=True)
class _Process(Dataset[Batch | Rejected]):
    read: Reader

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers that are not forked get a pickle, and the caller's hooks may be lambdas."""
        import cloudpickle

        return _unpickled_process, (cloudpickle.dumps(self.read),)

    def __getitem__(self, job: Job) -> Batch | Rejected:
        try:
            return job.batch(self.read)
        except Rejected as error:
            return error  # DataLoader would bury the message in a traceback, and keep its workers


def _unpickled_process(read: bytes) -> _Process:
    return _Process(pickle.loads(read))


def _as_it_is(batch: Any) -> Any:
    return batch


def _raise_if_failed(batch: Batch | Rejected) -> Batch:
    if isinstance(batch, Rejected):
        raise batch
    return batch
