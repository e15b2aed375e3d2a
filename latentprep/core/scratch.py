"""Working memory that spills to the local disk, so that a job's size is not bound by RAM.

Nothing here outlives the process. What must last is JSON Lines in the output folder, since SQLite
is not safe on every shared file system.
"""

import pickle
import sqlite3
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
        weakref.finalize(self, self._database.close)

    def __getitem__(self, key: Key) -> Value:
        query = "SELECT value FROM pairs WHERE key = ?"
        if self._is_unused or (row := self._run(query, key).fetchone()) is None:
            raise KeyError(key)
        return self._loads(row[0])

    def __contains__(self, key: object) -> bool:
        query = "SELECT 1 FROM pairs WHERE key = ?"
        return not self._is_unused and bool(self._run(query, key).fetchone())

    def __setitem__(self, key: Key, value: Value) -> None:
        self._is_unused = False
        self._run("REPLACE INTO pairs VALUES (?, ?)", key, self._dumps(value))

    def __delitem__(self, key: Key) -> None:
        if not self._run("DELETE FROM pairs WHERE key = ?", key).rowcount:
            raise KeyError(key)

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM pairs").fetchone()[0])

    def __iter__(self) -> Iterator[Key]:
        return (_loaded(key) for (key,) in self._rows("key"))

    def pairs(self) -> Iterator[tuple[Key, Value]]:
        """Like `items`, but without a query for each value."""
        return ((_loaded(key), self._loads(value)) for key, value in self._rows("key, value"))

    def _rows(self, columns: str) -> Iterator[Any]:
        query = f"SELECT {columns} FROM pairs WHERE key > ? ORDER BY key LIMIT {_PAGE_ROWS}"
        last: object = float("-inf")  # below every number and blob
        while rows := self._database.execute(query, (last,)).fetchall():
            yield from rows
            last = rows[-1][0]

    def _run(self, statement: str, key: object, *rest: bytes) -> sqlite3.Cursor:
        # As bytes, since a file's name need not be valid Unicode.
        stored = key.encode(errors="surrogatepass") if isinstance(key, str) else key
        return self._database.execute(statement, (stored, *rest))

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


def _loaded(key: int | bytes) -> Any:
    return key.decode(errors="surrogatepass") if isinstance(key, bytes) else key
