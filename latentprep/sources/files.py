"""Open users' lists, tables, configs and captions, but nothing that could block or never end."""

import errno
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from latentprep.core.errors import UsageError

_WINDOWS_CANNOT_RESOLVE = 1921
_SHELL_PIPES = Path("/dev/fd")


@contextmanager
def open_regular(path: Path, *, once: bool = False) -> Iterator[BinaryIO]:
    """A file that is opened only `once` may also be a shell's `<(...)`."""
    try:
        mode = path.stat().st_mode  # first, since opening a pipe waits for a writer
        is_from_shell = stat.S_ISFIFO(mode) and path.parent == _SHELL_PIPES
        if not (stat.S_ISREG(mode) or (is_from_shell and once)):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise UsageError(f"{path}: is {kind}. Put a regular file in its place.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UsageError(f"{path}: {why_unreadable(error)}") from error


def why_unreadable(error: OSError) -> str:
    if error.errno == errno.ELOOP or getattr(error, "winerror", None) == _WINDOWS_CANNOT_RESOLVE:
        return "is a link that leads in a circle. Correct or remove the link."
    return f"cannot be read ({error.strerror}). Check its path and permissions."
