"""What earlier runs learnt about the sources, so that a rerun need not open them."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from latentprep.errors import Reason, Rejected
from latentprep.hashing import Stamp, digest
from latentprep.media.info import MediaInfo, Source
from latentprep.media.probe import PROBE_VERSION, try_stamp
from latentprep.plan.sample import Sample, pixel_key
from latentprep.run.tasks import ProbeTask
from latentprep.store.files import in_lists, in_threads
from latentprep.store.memo import Memo
from latentprep.store.scratch import DiskDict

# These follow from a file's content. Others, such as a lost mount, may pass.
_LASTING_REASONS = {
    Reason.DAMAGED,
    Reason.NOT_LOCAL,
    Reason.NOT_MEDIA,
    Reason.TOO_LARGE,
    Reason.UNSUPPORTED,
    Reason.WRONG_DECODER,
}


class _SourceStates:
    def __init__(self) -> None:
        self._stamps = hashlib.sha256()

    def look_at(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Stamp | Rejected]]:
        for some in in_lists(paths):
            for path, stamp in zip(some, in_threads(try_stamp, some), strict=True):
                self._stamps.update(ascii(stamp).encode())
                yield path, stamp

    def identify(self) -> str:
        return digest(_readers(), self._stamps.hexdigest())


class Recall:
    def __init__(self, memo: Memo, *, trust: bool) -> None:
        self._memo, self._trust = memo, trust
        self._passing: DiskDict[str, Rejected] = DiskDict()  # true of this run alone
        self._working_folder = str(Path.cwd())
        self._seen = _SourceStates()  # as the plan takes them
        self._has_retries = False

    def probes_needed(self, paths: Iterable[Path]) -> Iterator[ProbeTask]:
        """Yield what to do before these files' probes can be looked up."""
        for path, stamp in self._seen.look_at(paths):
            if isinstance(stamp, Rejected):
                self._passing[self._key(path)] = stamp
                continue
            known = self._memo.get(self._key(path)) if self._trust else None
            if not known or (tuple(known["stamp"]), known["readers"]) != (stamp, _readers()):
                yield ProbeTask(path, stamp)

    def sources_seen(self) -> str | None:
        """Return `identify_sources` as of `probes_needed`, unless a file deserves another try."""
        return None if self._has_retries else self._seen.identify()

    def remember_probe(self, task: ProbeTask, result: Source | Rejected) -> str | None:
        """Return its key in the memo, if the result lasts."""
        key = self._key(task.path)
        if isinstance(result, Source):
            known = {"stamp": result.stamp, "sha256": result.sha256, "info": result.info.to_json()}
            self._has_retries |= result.stamp != task.stamp  # a link may be turned back later
        elif result.reason in _LASTING_REASONS:
            known = {"stamp": task.stamp, **_fields_of(result)}
        else:
            self._passing[key], self._has_retries = result, True
            return None
        self._memo[key] = known | {"readers": _readers()}
        return key

    def probe_of(self, path: Path) -> Source | Rejected:
        key = self._key(path)
        if key in self._passing:
            return self._passing[key]
        known = self._memo[key]
        if "reason" in known:
            return _rejection(known)
        info = MediaInfo.from_json(known["info"])
        return Source(path=path, stamp=tuple(known["stamp"]), sha256=known["sha256"], info=info)

    def failure_of(self, samples: Sequence[Sample]) -> Rejected | None:
        """Return why these very clips could not be decoded before."""
        key = _failure_key(samples)
        if not self._trust:
            self._memo.pop(key, None)
        known = self._memo.get(key)
        return _rejection(known) if known and known["clips"] == _identify(samples) else None

    def remember_failure(self, samples: Sequence[Sample], error: Rejected) -> None:
        if error.reason in _LASTING_REASONS:
            self._memo[_failure_key(samples)] = {"clips": _identify(samples), **_fields_of(error)}
        else:
            self._has_retries = True

    def _key(self, path: Path) -> str:
        return f"probe {os.path.join(self._working_folder, path)}"  # noqa: PTH118 - for speed


def identify_sources(paths: Iterable[Path]) -> str:
    """Identify what probing and decoding these files would give, without opening them."""
    states = _SourceStates()
    for _ in states.look_at(paths):
        pass
    return states.identify()


def _fields_of(error: Rejected) -> dict[str, Any]:
    return {"reason": error.reason.value, "message": str(error)}


def _rejection(known: dict[str, Any]) -> Rejected:
    return Rejected(known["message"], Reason(known["reason"]))


def _failure_key(samples: Sequence[Sample]) -> str:
    return f"failure {samples[0].source.sha256} {samples[0].item.dataset}"


def _identify(samples: Sequence[Sample]) -> str:
    return digest(_readers(), [pixel_key(s.source, s.clip, s.decoder) for s in samples])


@cache
def _readers() -> str:
    """Identify the decoders, since a new one may read what the last could not."""
    names = ("av", "decord", "pillow", "pillow-heif")
    versions = [[found.version for found in metadata.distributions(name=name)] for name in names]
    return digest(PROBE_VERSION, versions)[:8]
