"""What earlier runs learnt about the sources, so that a rerun need not open them."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from latentprep.core.errors import Reason, Rejected
from latentprep.core.hashing import digest
from latentprep.core.location import Location, SourceState
from latentprep.engine.tasks import ProbeTask
from latentprep.media.info import MediaInfo, Source
from latentprep.media.probe import PROBE_VERSION
from latentprep.media.sound import SOUND_VERSION
from latentprep.plan.keys import pixel_key
from latentprep.plan.kinds import AUDIO, Outputs
from latentprep.plan.sample import Sample
from latentprep.prepare.source_states import SourceStates
from latentprep.store.memo import MemoFile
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


class ProbeCache:
    def __init__(self, memo: MemoFile, *, trust: bool) -> None:
        self._memo, self._trust = memo, trust
        self._passing: DiskDict[str, Rejected] = DiskDict()  # failures that the next run retries
        self._out_of_reach: DiskDict[str, None] = DiskDict()
        self._absolute = partial(os.path.join, Path.cwd())
        self._seen = SourceStates()  # a digest of the sources that this run plans from
        self._has_retries = False

    def probes_needed(self, locations: Iterable[Location]) -> Iterator[ProbeTask]:
        """Yield what to do before these files' probes can be looked up."""
        stamps, renumbered = array("q"), DiskDict[str, ProbeTask]()
        for location, state in self._seen.look_at(locations):
            key = self._key(location)
            if isinstance(state, Rejected):
                self._passing[key], self._out_of_reach[key] = state, None
                continue
            stamps.append(hash(state.stamp))
            task, known = ProbeTask(location, state), self._memo.get(key) if self._trust else None
            if not known or known["readers"] != _readers() or not _looks_the_same(known, state):
                yield task
            elif known["inode"] not in (None, state.inode):
                if known["folder_time"] == state.folder_time:
                    renumbered[key] = task
                else:
                    yield task
        # These files have only a new inode, as some network disks give for no reason. Probe one
        # again only if another has the same stamp, since their folders may have been swapped.
        counts = Counter(stamps if renumbered else ())
        yield from (task for _, task in renumbered.pairs() if counts[hash(task.state.stamp)] > 1)

    def sources_seen(self) -> str | None:
        """Return `identify_sources` as of `probes_needed`, unless a file deserves another try."""
        return None if self._has_retries else _identify_states(self._seen)

    def remember_probe(self, task: ProbeTask, result: Source | Rejected) -> str | None:
        """Return its key in the memo, if the result lasts."""
        key, state = self._key(task.location), task.state
        known = state._asdict()
        if isinstance(result, Source):
            known |= {"stamp": result.stamp, "sha256": result.sha256, "info": result.info.to_json()}
            # If it changed after the leader looked, `_seen` does not describe what was probed.
            self._has_retries |= result.stamp != state.stamp
            old = self._memo.get(key, {})
            is_same_file = old.get("sha256") == result.sha256 and _looks_the_same(old, state)
            if is_same_file and old["inode"] != state.inode:
                known["inode"] = None  # this disk renumbers files, so stop comparing inodes
        elif result.reason in _LASTING_REASONS:
            known |= _fields_of(result)
        else:
            self._passing[key], self._has_retries = result, True
            return None
        self._memo[key] = known | {"readers": _readers()}
        return key

    def probe_of(self, location: Location) -> Source | Rejected:
        key = self._key(location)
        if key in self._passing:
            return self._passing[key]
        known = self._memo[key]
        if "reason" in known:
            return _rejection(known)
        info = MediaInfo.from_json(known["info"])
        return Source(
            location=location, stamp=tuple(known["stamp"]), sha256=known["sha256"], info=info
        )

    def probe_if_here(self, location: Location) -> Source | Rejected | None:
        return None if self._key(location) in self._out_of_reach else self.probe_of(location)

    def media_by_content(self) -> DiskDict[str, MediaInfo]:
        """Return what any run has learnt of the files with each hash, wherever they were."""
        media: DiskDict[str, MediaInfo] = DiskDict()
        for key, known in self._memo.pairs():
            if key.startswith("probe ") and "info" in known:
                media[known["sha256"]] = MediaInfo.from_json(known["info"])
        return media

    def failure_of(self, samples: Sequence[Sample], outputs: Outputs) -> Rejected | None:
        """Return why these very clips could not be decoded before."""
        key = _failure_key(samples)
        if not self._trust:
            self._memo.pop(key, None)
        known = self._memo.get(key)
        if known and known["clips"] == _identify(samples, outputs):
            return _rejection(known)
        return None

    def remember_failure(
        self, samples: Sequence[Sample], outputs: Outputs, error: Rejected
    ) -> None:
        if error.reason in _LASTING_REASONS:
            clips = _identify(samples, outputs)
            self._memo[_failure_key(samples)] = {"clips": clips, **_fields_of(error)}
        else:
            self._has_retries = True

    def _key(self, location: Location) -> str:
        return f"probe {location.address(self._absolute)}"


def identify_sources(locations: Iterable[Location]) -> str:
    """Identify what probing and decoding these files would give, without opening them."""
    states = SourceStates()
    for _ in states.look_at(locations):
        pass
    return _identify_states(states)


def _identify_states(states: SourceStates) -> str:
    return digest(_readers(), states.identify())


def _looks_the_same(known: dict[str, Any], state: SourceState) -> bool:
    return (tuple(known["stamp"]), known.get("real_path")) == (state.stamp, state.real_path)


def _fields_of(error: Rejected) -> dict[str, Any]:
    return {"reason": error.reason.value, "message": str(error)}


def _rejection(known: dict[str, Any]) -> Rejected:
    return Rejected(known["message"], Reason(known["reason"]))


def _failure_key(samples: Sequence[Sample]) -> str:
    partners = "".join(f" {one.source.sha256}" for one in samples[0].partners)
    return f"failure {samples[0].source.sha256} {samples[0].item.dataset}{partners}"


def _identify(samples: Sequence[Sample], outputs: Outputs) -> str:
    excerpts = (one for sample in samples for one in (sample.excerpt, *sample.partners))
    sound = [SOUND_VERSION] if AUDIO in outputs.encoders else []  # it may be the track that failed
    return digest(_readers(), [pixel_key(*one) for one in excerpts], *sound)


@cache
def _readers() -> str:
    """Identify the decoders, since a new one may read what the last could not."""
    names = ("av", "decord", "pillow", "pillow-heif")
    versions = [[found.version for found in metadata.distributions(name=name)] for name in names]
    return digest(PROBE_VERSION, versions)[:8]
