"""Gather a source's latents that start alike, so that one call to the VAE can make them all."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from latentprep.engine.tasks import DecodedClip, SourceTask
from latentprep.models.devices import Pixels
from latentprep.plan.sample import File

_LATENTS = ("video_latent", "image_latent")
_MAX_HELD_CLIPS = 4  # for each source under way


@dataclass(frozen=True, kw_only=True)
class Work:
    """One member of a network's batch."""

    source: str
    pixels_FHWC: Pixels
    keys: tuple[str, ...]  # of its results
    lengths: tuple[int, ...] = ()  # for the VAE, one for each key
    num_jobs: int  # that it completes, for the progress bar


class Prefixes:
    """Takes one task's clips as they come. A latent waits for the longest that starts like it."""

    def __init__(self, task: SourceTask) -> None:
        self._source = str(task)
        self._longest = _longest_by_key(task)
        self._awaited: defaultdict[str, set[str]] = defaultdict(set)
        for key, longest in self._longest.items():
            self._awaited[longest].add(key)
        self._held: dict[str, Work] = {}

    def add(self, decoded: DecodedClip) -> Iterator[Work]:
        latents = [file for file in decoded.job.files if file.kind in _LATENTS]
        for number, file in enumerate(latents):
            longest = self._longest[file.key]
            pixels_FHWC = decoded.pixels_FHWC
            if file.kind == "image_latent":
                pixels_FHWC = pixels_FHWC[:1].copy()  # a view would hold the whole clip
            self._hold(longest, file, pixels_FHWC, num_jobs=int(number == 0))
            self._awaited[longest].remove(file.key)
        for longest in [key for key in self._held if not self._awaited[key]]:
            yield self._held.pop(longest)
        while len(self._held) > _MAX_HELD_CLIPS:
            yield self._held.pop(next(iter(self._held)))

    def abandon(self) -> list[Work]:
        """Return what still waits, when no more clips will come."""
        return list(self._held.values())

    def _hold(self, longest: str, file: File, pixels_FHWC: Pixels, num_jobs: int) -> None:
        keys, lengths = (file.key,), (file.num_frames,)
        held = self._held.get(longest)
        self._held[longest] = Work(
            source=self._source,
            pixels_FHWC=max(held.pixels_FHWC, pixels_FHWC, key=len) if held else pixels_FHWC,
            keys=held.keys + keys if held else keys,
            lengths=held.lengths + lengths if held else lengths,
            num_jobs=held.num_jobs + num_jobs if held else num_jobs,
        )


def _longest_by_key(task: SourceTask) -> dict[str, str]:
    """Map each latent's key to that of the longest one whose pixels start with its own."""
    files = [file for job in task.jobs for file in job.files if file.kind in _LATENTS]
    by_start: defaultdict[object, dict[str, tuple[int | None, ...]]] = defaultdict(dict)
    longest = {}
    for file in sorted(files, key=lambda file: -file.num_frames):
        clip = file.clip
        assert clip
        frames = (*clip.frames, *[None] * (file.num_frames - len(clip.frames)))  # None is grey
        longer = by_start[clip.frames[0], clip.scaling, clip.crop_yx, clip.size_hw, clip.flip]
        matches = (key for key, others in longer.items() if others[: len(frames)] == frames)
        longest[file.key] = next(matches, file.key)
        longer.setdefault(longest[file.key], frames)
    return longest
