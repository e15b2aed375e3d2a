"""The store of a job that has one rank. torch has none for that on Windows."""

import threading


class LocalStore:
    """What `Ranks` uses of `torch.distributed.Store`."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def add(self, key: str, amount: int) -> int:
        with self._lock:
            total = int(self._values.get(key, 0)) + amount
            self.set(key, str(total))
        return total

    def delete_key(self, key: str) -> None:
        del self._values[key]
