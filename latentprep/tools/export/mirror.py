"""Bring a folder up to date with the planned files, and leave other people's files alone."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from latentprep.core.errors import RunError, UsageError
from latentprep.core.hashing import digest
from latentprep.store.files import stays_inside, write_atomically
from latentprep.store.foreign import RECEIPTS_FOLDER, Receipts
from latentprep.store.lock import locked

_NUM_THREADS = 4  # most of a file's time is spent waiting for the disk


@dataclass(frozen=True, slots=True)
class Output:
    """One file of an export. Nothing is read until `make` is called."""

    name: str  # its path within the export
    key: str  # changes whenever its content would
    make: Callable[[], bytes | Iterable[bytes]]
    is_index: bool = False  # it is planned last, and exists only while the export is complete

    @classmethod
    def index(cls, name: str, text: str) -> "Output":
        return cls(name, digest(text), text.encode, is_index=True)


@dataclass
class Changes:
    current: set[str] = field(default_factory=set)  # names that stay as they are
    stale: list[str] = field(default_factory=list)  # to delete, in this order
    num_dropped: int = 0  # of those, the ones that are not written again
    num_to_write: int = 0
    strays: list[str] = field(default_factory=list)  # not ours, but named and placed like ours


def mirror(source: Path, root: Path, writer: str, plan: Callable[[], Iterable[Output]]) -> Changes:
    """Stale files are deleted before any is written, so old and new files never mix."""
    receipts = Receipts(root)
    with locked(root, root / RECEIPTS_FOLDER / "lock", "--to"):
        changes = _compare(root, receipts.keys_by_name(writer), plan())
        _claim(root, writer, source, changes)
        _delete(root, changes.stale)
        receipts.keep_only(writer, changes.current)
        if changes.num_to_write:
            outputs = (output for output in plan() if output.name not in changes.current)
            with tqdm(outputs, "files", changes.num_to_write, leave=False, disable=None) as bar:
                _write(root, receipts, writer, bar)
    return changes


def _compare(root: Path, earlier: dict[str, str | None], outputs: Iterable[Output]) -> Changes:
    """Find what must change, or refuse while all is still untouched. This empties `earlier`."""
    for name, key in earlier.items():
        if key is None:
            raise UsageError(
                f"{root / name}: has been changed since it was exported, and would be lost. Move "
                "it away or delete it, then export again."
            )
    changes, indexes, places = Changes(), [], set()
    for output in outputs:
        if not stays_inside(output.name):  # some names hold a row's size or repeats
            raise RunError(
                f"{root}: a row would put {output.name!r} outside it. Run its job again."
            )
        path = PurePosixPath(output.name)
        if path.parent.name and (place := f"{path.parent}/*{path.suffix}") not in places:
            places.add(place)
            found = (file.relative_to(root).as_posix() for file in root.glob(place))
            changes.strays += (name for name in found if name not in earlier)
        key = earlier.pop(output.name, None)
        if key is None:
            _check_free(root / output.name)
        if key and output.is_index:
            indexes.append(output.name)
        if key == output.key:
            changes.current.add(output.name)
            continue
        changes.num_to_write += 1
        if key and not output.is_index:
            changes.stale.append(output.name)
    changes.num_dropped = len(earlier)
    if changes.num_to_write or earlier:
        changes.num_to_write += len(changes.current.intersection(indexes))
        changes.current.difference_update(indexes)
        changes.stale = [*indexes, *changes.stale, *earlier]
    return changes


def _claim(root: Path, writer: str, source: Path, changes: Changes) -> None:
    """Record whose export this is, and refuse to delete that of another folder.

    If any file is still current, the same folder has only been moved.
    """
    record, name = root / RECEIPTS_FOLDER / f"{writer}.source", bytes(source.resolve())
    earlier = record.read_bytes() if record.exists() else name
    if earlier != name and changes.stale and not changes.current:
        raise UsageError(
            f"{root}: holds the export of {os.fsdecode(earlier)}, which would be deleted. Use "
            f"another --to, or delete {record} to have it replaced."
        )
    write_atomically(record, [name])


def _check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(
            f"{path}: was not written by this export, and would be replaced. Move it away, or use "
            "another --to."
        )


def _delete(root: Path, names: list[str]) -> None:
    for name in names:
        (root / name).unlink()
    for folder in {(root / name).parent for name in names} - {root}:
        if not folder.is_symlink() and not any(folder.iterdir()):
            folder.rmdir()


def _write(root: Path, receipts: Receipts, writer: str, outputs: Iterable[Output]) -> None:
    def write(output: Output) -> None:
        _check_free(root / output.name)  # hours may have passed since the plan
        receipts.write(output.name, output.key, writer, output.make())

    pending: deque[Future[None]] = deque()

    def wait_until(num_pending: int) -> None:
        while len(pending) > num_pending:
            pending.popleft().result()

    with ThreadPoolExecutor(_NUM_THREADS) as threads:
        for output in outputs:
            wait_until(0 if output.is_index else _NUM_THREADS - 1)
            pending.append(threads.submit(write, output))
        wait_until(0)
