"""Take the state of many sources, without opening any."""

import hashlib
from collections.abc import Iterable, Iterator

from latentprep.core.errors import Rejected
from latentprep.core.location import Location, SourceState, shared_calls
from latentprep.store.files import in_lists, in_threads


class SourceStates:
    """Looks at sources, and keeps one digest of all the states that it saw."""

    def __init__(self) -> None:
        self._seen = hashlib.sha256()
        self._cached = shared_calls()

    def look_at(
        self, locations: Iterable[Location]
    ) -> Iterator[tuple[Location, SourceState | Rejected]]:
        for some in in_lists(locations):
            for location, state in zip(some, in_threads(self._state_of, some), strict=True):
                # Leave out `folder_time`, or a new file beside a source would change the digest.
                self._seen.update(ascii(state[:3] if isinstance(state, tuple) else state).encode())
                yield location, state

    def identify(self) -> str:
        return self._seen.hexdigest()

    def _state_of(self, location: Location) -> SourceState | Rejected:
        try:
            return location.state(self._cached)
        except OSError as error:
            return Rejected.from_os_error(error)
        except Rejected as error:
            return error
