"""One writer to a folder. The system frees the lock when its process ends, however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from latentprep.core.errors import RunError


@contextmanager
def locked(root: Path, lock_file: Path, flag: str) -> Iterator[None]:
    """Hold the folder's lock, or raise. The error names `flag`, such as --output_dir."""
    lock = filelock.FileLock(lock_file, timeout=0)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        # Only where the file system has no flock can a lock outlive its job.
        is_soft = isinstance(lock, filelock.SoftFileLock)
        raise RunError(
            f"{root}: another job is writing here. Wait for it, or use another {flag}."
            + (f" If that job is dead, delete {lock_file}." if is_soft else "")
        ) from error
    except OSError as error:
        raise RunError(
            f"{root}: cannot be written to ({error.strerror}). Use another {flag}."
        ) from error
    try:
        yield
    finally:
        lock.release()
