"""The address of an input. Nothing else opens a source, or asks its disk about it."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from latentprep.core.errors import Reason, Rejected
from latentprep.core.hashing import Stamp, digest, stamp_of
from latentprep.core.systems import change_time_ns


class SourceState(NamedTuple):
    """What shows, without opening a source, that it is still the file that was probed.

    The stamp is not enough, since files that were unpacked together can share size and times.
    """

    stamp: Stamp
    real_path: str  # a digest. It changes when any link in the path points somewhere new
    # It changes when another file is moved here. On some network disks it changes for no reason.
    inode: int
    folder_time: int  # when its folder was last renamed, or a name in the folder changed


@dataclass(frozen=True, slots=True)
class Location:
    """A local file, or a folder of frames. Its methods raise `OSError` if it is out of reach."""

    path: Path

    @classmethod
    def at(cls, folder: Path, address: str) -> "Location":
        """Return the source with an `address` that was written as seen from `folder`."""
        return cls(folder / address)

    def address(self, spell: Callable[[Path], str]) -> str:
        """Return what a row's `origin` or the memo calls it. `spell` writes a local path."""
        return spell(self.path)

    def __str__(self) -> str:
        return self.address(str)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        """It is safe in the name of a file that we write."""
        return self.path.stem

    def open(self) -> BinaryIO:
        """Return a seekable file. A pipe is rejected, since opening it could block for ever."""
        if stat.S_IFMT(self.path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise Rejected("is a pipe or a device. List a media file.", Reason.NOT_MEDIA)
        return self.path.open("rb")

    def local_file(self) -> str | None:
        """Return a path for a library to open, or None if the source is not a file of its own."""
        return str(self.path.absolute())

    def members(self) -> "list[Location] | None":
        """Return what a folder holds, in any order, or None for a file."""
        return list(map(Location, self.path.iterdir())) if self.path.is_dir() else None

    def stamp(self) -> Stamp:
        return stamp_of(self.path)

    def state(self, cached: Callable[..., Any]) -> SourceState:
        """`cached(function, *arguments)` makes a call once for all the sources that share it."""
        status, (folder, name) = self.path.lstat(), os.path.split(self.path)
        if stat.S_ISLNK(status.st_mode):
            status, (folder, name) = self.path.stat(), os.path.split(os.path.realpath(self.path))
        # On Windows, what looks like a folder may be a junction, which `lstat` does not follow.
        stamp = stamp_of(self.path, status if stat.S_ISREG(status.st_mode) else None)
        real_folder, folder_time = cached(_real_path_and_time, folder)
        return SourceState(stamp, digest(real_folder, name)[:12], status.st_ino, folder_time)


def _real_path_and_time(folder: str) -> tuple[str, int]:
    return os.path.realpath(folder), change_time_ns(Path(folder), Path(folder).stat())
