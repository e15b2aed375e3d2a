"""Gather a source's latents that start alike, so that one call to the VAE can make them all."""

from collections import defaultdict
from collections.abc import Iterator

from latentprep.engine.batching import Member
from latentprep.engine.tasks import SourceTask
from latentprep.plan.inputs import ControlPart
from latentprep.plan.kinds import VAE

_MAX_HELD_CLIPS = 4  # for each source under way


class Prefixes:
    """Takes one task's clips as they come. A latent waits for the longest that starts like it."""

    def __init__(self, task: SourceTask) -> None:
        self._longest = _longest_by_key(task)
        self._awaited: defaultdict[str, set[str]] = defaultdict(set)
        for key, longest in self._longest.items():
            self._awaited[longest].add(key)
        self._held: dict[str, Member] = {}

    def add(self, member: Member) -> Iterator[Member]:
        """Yield the members that are complete, or for which there is no more room."""
        keys = member.targets[0].kinds.keys()
        longest = self._longest[next(iter(keys))]
        self._awaited[longest] -= keys
        held = self._held.get(longest)
        self._held[longest] = _joined(held, member) if held else member
        if not self._awaited[longest]:
            yield self._held.pop(longest)
        elif len(self._held) > _MAX_HELD_CLIPS:
            yield self._held.pop(next(iter(self._held)))

    def abandon(self) -> list[Member]:
        """Return what still waits, when no more clips will come."""
        return list(self._held.values())


def _joined(first: Member, second: Member) -> Member:
    assert first.shape
    assert second.shape
    return first._replace(
        value=max(first.value, second.value, key=len),
        targets=first.targets + second.targets,
        shape=max(first.shape, second.shape),
        lengths=first.lengths + second.lengths,
        num_jobs=first.num_jobs + second.num_jobs,
    )


def _longest_by_key(task: SourceTask) -> dict[str, str]:
    """Map each latent's key to that of the longest one whose pixels start with its own."""
    latents = [
        latent for job in task.jobs for latent in job.artifacts if latent.kind.encoder == VAE
    ]
    by_start: defaultdict[object, dict[str, tuple[int | None, ...]]] = defaultdict(dict)
    longest = {}
    for latent in sorted(latents, key=lambda latent: -latent.num_frames):
        clip = latent.excerpts[0].clip
        grey = [None] * (latent.num_frames - len(clip.frames))
        frames = (clip.frames[0], *grey, *clip.frames[1:])
        start = clip.frames[0], clip.scaling, clip.crop_yx, clip.size_hw, clip.flip
        longer = by_start[latent.key if isinstance(latent.kind.frames, ControlPart) else start]
        matches = (key for key, others in longer.items() if others[: len(frames)] == frames)
        longest[latent.key] = next(matches, latent.key)
        longer.setdefault(longest[latent.key], frames)
    return longest
