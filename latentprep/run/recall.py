"""What earlier runs learnt about the sources, so that a rerun need not open them."""

from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from latentprep.errors import Reason, Rejected
from latentprep.hashing import Stamp, digest, stamp_of
from latentprep.media.info import MediaInfo, Source
from latentprep.media.probe import PROBE_VERSION
from latentprep.plan.sample import Sample, pixel_key
from latentprep.store.memo import Memo

# These follow from a file's content. Others, such as a lost mount, may pass.
_LASTING_REASONS = {
    Reason.DAMAGED,
    Reason.NOT_LOCAL,
    Reason.NOT_MEDIA,
    Reason.TOO_LARGE,
    Reason.UNSUPPORTED,
    Reason.WRONG_DECODER,
}


class Recall:
    def __init__(self, memo: Memo, *, trust: bool) -> None:
        self._memo, self._trust = memo, trust
        self._stamps: dict[Path, Stamp] = {}  # of the files that go to be probed

    def probe_of(self, path: Path) -> Source | Rejected | None:
        """Return what a probe would find, or None if one is needed."""
        try:
            stamp = stamp_of(path)
        except OSError as error:
            return Rejected.from_os_error(error)
        known = self._get(_probe_key(path, stamp))
        if known is None:
            self._stamps[path] = stamp
            return None
        if "reason" in known:
            return _rejection(known)
        info = MediaInfo.from_json(known["info"])
        return Source(path=path, stamp=stamp, sha256=known["sha256"], info=info)

    def remember_probe(self, path: Path, result: Source | Rejected) -> None:
        stamp = self._stamps.pop(path)
        if isinstance(result, Rejected):
            self._remember(_probe_key(path, stamp), result)
        else:
            known = {"sha256": result.sha256, "info": result.info.to_json()}
            self._memo[_probe_key(path, result.stamp)] = known

    def failure_of(self, samples: Sequence[Sample]) -> Rejected | None:
        known = self._get(_failure_key(samples))
        return _rejection(known) if known else None

    def remember_failure(self, samples: Sequence[Sample], error: Rejected) -> None:
        self._remember(_failure_key(samples), error)

    def _get(self, key: str) -> dict[str, Any] | None:
        if not self._trust and key in self._memo:
            self._memo[key] = None
        return self._memo.get(key)

    def _remember(self, key: str, error: Rejected) -> None:
        if error.reason in _LASTING_REASONS:
            self._memo[key] = {"reason": error.reason.value, "message": str(error)}


def _rejection(known: dict[str, Any]) -> Rejected:
    return Rejected(known["message"], Reason(known["reason"]))


def _probe_key(path: Path, stamp: Stamp) -> str:
    return digest("probe", _readers(), str(path.absolute()), stamp)


def _failure_key(samples: Sequence[Sample]) -> str:
    return digest("failure", _readers(), [pixel_key(s.source, s.clip, s.decoder) for s in samples])


@cache
def _readers() -> str:
    """Identify the decoders, since a new one may read what the last could not."""
    names = ("av", "decord", "pillow", "pillow-heif")
    versions = [[found.version for found in metadata.distributions(name=name)] for name in names]
    return digest(PROBE_VERSION, versions)
