"""What shows, without opening a source, that it is still the file that was probed.

Its size and times are not enough, since files that were unpacked together can share them.
"""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from latentprep.core.errors import Rejected
from latentprep.core.hashing import Stamp, digest
from latentprep.core.location import Location
from latentprep.core.systems import change_time_ns
from latentprep.store.files import in_lists, in_threads


class SourceState(NamedTuple):
    stamp: Stamp
    real_path: str  # a digest. It changes when a link, anywhere on the way, is turned elsewhere
    # It changes when another file is moved here. On some network disks it changes for no reason.
    inode: int
    folder_time: int  # when names in its folder, or the folder's own, last changed


class SourceStates:
    """Looks at sources, and can then identify all that it saw."""

    def __init__(self) -> None:
        self._seen = hashlib.sha256()
        self._folder = lru_cache(maxsize=4096)(_real_path_and_time)

    def look_at(
        self, locations: Iterable[Location]
    ) -> Iterator[tuple[Location, SourceState | Rejected]]:
        for some in in_lists(locations):
            for location, state in zip(some, in_threads(self._state_of, some), strict=True):
                # Not the folder's time, or any new file beside the sources would count.
                self._seen.update(ascii(state[:3] if isinstance(state, tuple) else state).encode())
                yield location, state

    def identify(self) -> str:
        return self._seen.hexdigest()

    def _state_of(self, location: Location) -> SourceState | Rejected:
        try:
            stamp, status = location.stamp(), location.path.lstat()
            folder, name = os.path.split(location.path)
            if stat.S_ISLNK(status.st_mode):
                (folder, name), status = (
                    os.path.split(os.path.realpath(location.path)),
                    location.path.stat(),
                )
            real_folder, folder_time = self._folder(folder)
        except OSError as error:
            return Rejected.from_os_error(error)
        return SourceState(stamp, digest(real_folder, name)[:12], status.st_ino, folder_time)


def _real_path_and_time(folder: str) -> tuple[str, int]:
    return os.path.realpath(folder), change_time_ns(Path(folder), Path(folder).stat())
