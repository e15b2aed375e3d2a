"""Files that appear whole or not at all."""

import errno
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from latentprep.errors import RunError

logger = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def stage(path: Path, chunks: Iterable[bytes]) -> Path:
    """Write what will be `path` beside it, under a hidden name."""
    partial = partial_of(path)
    partial.unlink(missing_ok=True)  # a leftover may be a link to a published file
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)  # a failed write names no file by itself
        raise
    return partial


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    stage(path, chunks).replace(path)


def link_atomically(source: Path, path: Path) -> None:
    """Make `path` a hard link to `source`, or a copy where links fail."""
    partial = partial_of(path)
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOSPC):
            raise
        shutil.copyfile(source, partial)
    partial.replace(path)
    partial.unlink(missing_ok=True)  # renaming onto another link of the same file does nothing


def json_lines(rows: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    return (json.dumps(row).encode() + b"\n" for row in rows)


def read_json_lines(path: Path, *, skip_damaged: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the rows of one of our files. One that is absent has none."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError) as error:
                if skip_damaged:
                    logger.warning("%s: line %d is damaged, so its work is redone.", path, number)
                    continue
                raise RunError(
                    f"{path}: line {number} is damaged. Delete that line and run again."
                ) from error
