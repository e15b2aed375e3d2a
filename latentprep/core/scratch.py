"""Working memory that spills to the local disk, so that a job's size is not bound by RAM.

Nothing here outlives the process. What must last is JSON Lines in the output folder, since SQLite
is not safe on every shared file system.
"""

import pickle
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

Key = TypeVar("Key", int, str)
Value = TypeVar("Value")

_PAGE_ROWS = 256
_SAMPLE_BYTES = 4096


class DiskDict(MutableMapping[Key, Value]):
    """Iterates in the order of its keys, and may change meanwhile. A value that is read is a copy.

    Values that are `packed` are compressed against the first, which suits many that look alike.
    Threads may share it to read.
    """

    def __init__(self, *, packed: bool = False) -> None:
        self._is_packed, self._sample = packed, b""
        self._is_unused = True  # many stay so, and are asked for each sample
        self._database = sqlite3.connect("", check_same_thread=False)  # nameless, in TMPDIR
        self._database.executescript(
            "PRAGMA journal_mode=OFF; PRAGMA secure_delete=OFF;"
            "CREATE TABLE pairs (key PRIMARY KEY, value);"
            "BEGIN"  # one transaction for good, or each query would open its own
        )
        self._lock = threading.Lock()
        weakref.finalize(self, self._database.close)

    def __getitem__(self, key: Key) -> Value:
        query = "SELECT value FROM pairs WHERE key = ?"
        if self._is_unused or not (rows := self._run(query, _stored(key))):
            raise KeyError(key)
        return self._loads(rows[0][0])

    def __contains__(self, key: object) -> bool:
        query = "SELECT 1 FROM pairs WHERE key = ?"
        return not self._is_unused and bool(self._run(query, _stored(key)))

    def __setitem__(self, key: Key, value: Value) -> None:
        self._is_unused = False
        self._run("REPLACE INTO pairs VALUES (?, ?)", _stored(key), self._dumps(value))

    def __delitem__(self, key: Key) -> None:
        if key not in self:
            raise KeyError(key)
        self._run("DELETE FROM pairs WHERE key = ?", _stored(key))

    def __len__(self) -> int:
        return int(self._run("SELECT count(*) FROM pairs")[0][0])

    def __iter__(self) -> Iterator[Key]:
        return (_loaded(key) for (key,) in self._rows("key"))

    def pairs(self) -> Iterator[tuple[Key, Value]]:
        """Like `items`, but without a query for each value."""
        return ((_loaded(key), self._loads(value)) for key, value in self._rows("key, value"))

    def _rows(self, columns: str) -> Iterator[Any]:
        query = f"SELECT {columns} FROM pairs WHERE key > ? ORDER BY key LIMIT {_PAGE_ROWS}"
        last: object = float("-inf")  # below every number and blob
        while rows := self._run(query, last):
            yield from rows
            last = rows[-1][0]

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._lock:  # without it, Python 3.12 can give one thread the rows of another's query
            return self._database.execute(statement, values).fetchall()

    def _dumps(self, value: Value) -> bytes:
        data = pickle.dumps(value, protocol=5)
        if not self._is_packed:
            return data
        self._sample = self._sample or data[:_SAMPLE_BYTES]
        packer = zlib.compressobj(1, memLevel=4, zdict=self._sample)  # which starts quickly
        return packer.compress(data) + packer.flush()

    def _loads(self, data: bytes) -> Value:
        if self._is_packed:
            data = zlib.decompressobj(zdict=self._sample).decompress(data)
        value: Value = pickle.loads(data)
        return value


def _stored(key: object) -> object:
    """Text goes as bytes, since a file's name need not be valid Unicode."""
    return key.encode(errors="surrogatepass") if isinstance(key, str) else key


def _loaded(key: int | bytes) -> Any:
    return key.decode(errors="surrogatepass") if isinstance(key, bytes) else key
