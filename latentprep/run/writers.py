"""Threads that serialise and save, so that the encoder never waits for the disk."""

import io
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from latentprep.run.progress import Stopwatch
from latentprep.store.staging import Staging


class WriterPool:
    def __init__(self, staging: Staging, num_threads: int, stopwatch: Stopwatch) -> None:
        self._staging, self._stopwatch = staging, stopwatch
        self._threads = ThreadPoolExecutor(num_threads, thread_name_prefix="writer")
        self._slots = threading.Semaphore(4 * num_threads)
        self._error: BaseException | None = None

    def __enter__(self) -> "WriterPool":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._stopwatch.time("waiting for writers"):
            self._threads.shutdown()  # on failure too, so that finished work is kept
        if error_type is None:
            self.check()

    def check(self) -> None:
        if self._error:
            raise self._error

    def save_tensor(self, key: str, tensor: torch.Tensor, num_tokens: int | None = None) -> None:
        self.save(key, ".pt", lambda: _tensor_bytes(tensor), num_tokens)

    def save(
        self, key: str, suffix: str, serialise: Callable[[], bytes], num_tokens: int | None = None
    ) -> None:
        """Queue a file. This blocks while the writers are behind."""
        self.check()
        with self._stopwatch.time("waiting for writers"):
            self._slots.acquire()
        future = self._threads.submit(
            lambda: self._staging.put(key, suffix, serialise(), num_tokens)
        )
        future.add_done_callback(self._finish)

    def _finish(self, future: Future[None]) -> None:
        self._error = self._error or future.exception()
        self._slots.release()


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    buffer = io.BytesIO()
    # A view would be saved with its whole batch.
    torch.save(tensor.clone(memory_format=torch.contiguous_format), buffer)
    return buffer.getvalue()
