"""Working memory that spills to the local disk, so that a job's size is not bound by RAM.

Nothing here outlives the process. What must last is JSON Lines in the output folder, since SQLite
is not safe on every shared file system.
"""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

Key = TypeVar("Key", int, str)
Value = TypeVar("Value")

_PAGE_ROWS = 256


def scratch_database(owner: object, schema: str, cache_mib: int = 2) -> sqlite3.Connection:
    """Open a nameless database in TMPDIR, which lasts as long as `owner`."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(
        f"PRAGMA journal_mode=OFF; PRAGMA secure_delete=OFF; PRAGMA cache_size=-{cache_mib << 10};"
        f"{schema}; BEGIN"  # one transaction for good, or each query would open its own
    )
    weakref.finalize(owner, database.close)
    return database


def pages(
    database: sqlite3.Connection, columns: str, table: str, condition: str = "1"
) -> Iterator[list[Any]]:
    """Yield rows a few at a time, ordered by the first column. The table may change meanwhile."""
    first = columns.partition(",")[0]
    query = f"SELECT {columns} FROM {table} WHERE {first} > ? AND ({condition}) ORDER BY {first}"
    last: object = float("-inf")  # below every number, text and blob
    while rows := database.execute(f"{query} LIMIT {_PAGE_ROWS}", (last,)).fetchall():
        yield rows
        last = rows[-1][0]


class DiskDict(MutableMapping[Key, Value]):
    """Iterates in the order of its keys. A value that is read is a copy."""

    def __init__(self) -> None:
        self._database = scratch_database(self, "CREATE TABLE pairs (key PRIMARY KEY, value)")

    def __getitem__(self, key: Key) -> Value:
        row = self._run("SELECT value FROM pairs WHERE key = ?", key).fetchone()
        if row is None:
            raise KeyError(key)
        value: Value = pickle.loads(row[0])
        return value

    def __contains__(self, key: object) -> bool:
        return bool(self._run("SELECT 1 FROM pairs WHERE key = ?", key).fetchone())

    def __setitem__(self, key: Key, value: Value) -> None:
        self._run("REPLACE INTO pairs VALUES (?, ?)", key, pickle.dumps(value, protocol=5))

    def __delitem__(self, key: Key) -> None:
        if not self._run("DELETE FROM pairs WHERE key = ?", key).rowcount:
            raise KeyError(key)

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM pairs").fetchone()[0])

    def __iter__(self) -> Iterator[Key]:
        return (_loaded(key) for page in pages(self._database, "key", "pairs") for (key,) in page)

    def pairs(self) -> Iterator[tuple[Key, Value]]:
        """Like `items`, but without a query for each value."""
        for page in pages(self._database, "key, value", "pairs"):
            yield from ((_loaded(key), pickle.loads(value)) for key, value in page)

    def _run(self, statement: str, key: object, *rest: bytes) -> sqlite3.Cursor:
        # As bytes, since a file's name need not be valid Unicode.
        stored = key.encode(errors="surrogatepass") if isinstance(key, str) else key
        return self._database.execute(statement, (stored, *rest))


def _loaded(key: int | bytes) -> Any:
    return key.decode(errors="surrogatepass") if isinstance(key, bytes) else key
