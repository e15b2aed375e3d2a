"""Ctrl-C and pre-emption."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_GRACE_SECONDS = 20  # within the 30 that torchrun and Slurm allow


class Terminated(KeyboardInterrupt):
    """SIGTERM has come."""


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise on the first signal. Later ones wait, since a launcher passes on what we also got."""
    deadline = threading.Timer(_GRACE_SECONDS, os._exit, args=(1,))  # as safe for data as a kill
    deadline.daemon = True
    first = threading.Lock()  # a second signal can arrive between any two steps of `stop`

    def stop(number: int, _frame: object) -> None:
        if first.acquire(blocking=False):
            deadline.start()
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    is_allowed = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_allowed else ()
    previous = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        deadline.cancel()
        for number, handler in previous.items():
            signal.signal(number, handler)
