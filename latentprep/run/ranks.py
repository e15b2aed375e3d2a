"""How ranks work together: through torch.distributed's store, and no collective.

A collective has a deadline and waits for the slowest rank. Here a rank claims a task when it is
free, and can idle for as long as the others need.
"""

import os
import pickle
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_CHUNK_BYTES = 4 << 20  # the store takes 8 MiB in one value
_FAILURE_KEY = "failure"


class PeerFailed(Exception):
    """Another rank has failed, and has said why."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Ranks:
    """This process's place among the ranks. Safe to share among threads."""

    def __init__(self) -> None:
        self.rank, self.world_size = 0, 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            joined = dist.rendezvous("env://", timeout=timedelta(minutes=30))
            self._connection, self.rank, self.world_size = next(joined)
        else:
            self._connection = dist.HashStore()
        # torchrun's store outlives a restart, with the last attempt's keys in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"latentprep/{attempt}", self._connection)
        self._task_counts: dict[str, int] = {}

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def announce(self, name: str, value: object) -> None:
        """Leave a value for any rank to `receive`."""
        data = pickle.dumps(value)
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{name}/{number}", data[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
        self._store.set(name, str(len(starts)))

    def receive(self, name: str, *, last_reader: bool = False) -> Any:
        """Wait for a value, unless a rank fails first."""
        pause = 0.001
        while not self._store.check([name]):
            self.check()
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
        keys = [f"{name}/{number}" for number in range(int(self._store.get(name)))]
        data = b"".join(map(self._store.get, keys))
        if last_reader:
            for key in (name, *keys):
                self._store.delete_key(key)
        return pickle.loads(data)

    def offer(self, queue: str, tasks: Sequence[object]) -> None:
        """Leave tasks for the ranks to `claim`, in this order."""
        self.announce(f"{queue}/count", len(tasks))
        for number, task in enumerate(tasks):
            self.announce(f"{queue}/task{number}", task)

    def claim(self, queue: str) -> Any | None:
        """Return a task that no other rank has, or None when none is left."""
        self.check()
        if queue not in self._task_counts:
            self._task_counts[queue] = self.receive(f"{queue}/count")
        number = self.add(f"{queue}/claimed", 1) - 1
        if number >= self._task_counts[queue]:
            return None
        return self.receive(f"{queue}/task{number}", last_reader=True)

    def gather(self, name: str, value: Any) -> list[Any]:
        """Return every rank's value on the leader. The others get none, and do not wait."""
        if not self.is_leader:
            self.announce(f"{name}/rank{self.rank}", value)
            return []
        others = (f"{name}/rank{rank}" for rank in range(1, self.world_size))
        return [value, *(self.receive(other, last_reader=True) for other in others)]

    def add(self, counter: str, amount: int) -> int:
        """Add to a counter that all ranks share, and return its total."""
        return self._store.add(counter, amount)

    def is_first_to_fail(self) -> bool:
        return self.add("failures", 1) == 1

    def announce_failure(self, status: int) -> None:
        self._store.set(_FAILURE_KEY, str(status))

    def check(self) -> None:
        if self._store.check([_FAILURE_KEY]):
            raise PeerFailed(int(self._store.get(_FAILURE_KEY)))

    def leave(self, patience_seconds: float = 5) -> None:
        """Give the others time to save their work, since torchrun ends them when one fails."""
        deadline = time.monotonic() + patience_seconds
        left = self.add("left", 1)
        try:
            while left < self.world_size and time.monotonic() < deadline:
                time.sleep(0.02)
                left = self.add("left", 0)
        except dist.DistError:
            return  # the store went away with the rank that held it, which was the last to wait
