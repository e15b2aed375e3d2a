"""A dataset without torch: its items, their plans and their pixels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from latentprep.errors import Rejected
from latentprep.geometry import Geometry
from latentprep.media.info import Decoder, FrameRequest, Scaled, Scaling, Source
from latentprep.media.installation import check_blame
from latentprep.media.probe import check_unchanged, probe
from latentprep.media.read import choose_decoder, read_frames
from latentprep.plan.captions import final_caption, shuffled_captions
from latentprep.plan.clip import Clip, plan_clips
from latentprep.plan.sample import Sample
from latentprep.plan.settings import Settings, resolve
from latentprep.sources.item import Choices, Item, Listing


@dataclass(kw_only=True)
class Catalog:
    listing: Listing
    geometry: Geometry
    flags: Choices
    seed: int | None
    probes: dict[Path, Source | Rejected] = field(default_factory=dict)  # filled on demand
    # Takes their place in the main job, whose ranks probe everything beforehand.
    look_up: Callable[[Path], Source | Rejected] | None = None

    def unprobed_paths(self) -> list[Path]:
        if self.look_up:
            return []
        paths = dict.fromkeys(item.path for item in self.listing.items if not item.problem)
        return [path for path in paths if path not in self.probes]

    def settings_of(self, item: Item) -> Settings:
        return resolve(self.geometry, item.config, self.flags)

    def plan(self, index: int, draw: int = 0) -> list[Sample]:
        """Plan an item, or raise `Rejected`. Without a seed, `draw` decides its crop and flip."""
        item = self.listing.items[index]
        source = item.problem or (self.look_up or self._probe)(item.path)
        if isinstance(source, Rejected):
            raise source.about(item.source)
        settings = self.settings_of(item)
        # Seeded by content, so that renaming or reordering files keeps their crops.
        seed = str(draw) if self.seed is None else f"{self.seed} {source.sha256}"
        try:
            clips = plan_clips(source.info, settings, seed)
            decoder = choose_decoder(source.info, settings.decoder)
        except Rejected as error:
            raise error.about(item.source) from error
        caption = final_caption(item.caption, settings)
        orders = shuffled_captions(item, settings, self.seed)
        return [
            Sample(
                item=item,
                settings=settings,
                source=source,
                clip=clip,
                decoder=decoder,
                caption=caption,
                shuffled_captions=orders,
            )
            for clip in clips
        ]

    def _probe(self, path: Path) -> Source | Rejected:
        if path not in self.probes:
            self.probes[path] = try_probe(path)
        return self.probes[path]


def try_probe(path: Path) -> Source | Rejected:
    try:
        return probe(path)
    except Rejected as error:
        check_blame(error)
        return Rejected(str(error), error.reason)  # without the frames that its traceback holds


def read_clips(
    source: Source, clips: Sequence[Clip], decoder: Decoder, threads: int
) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Yield each clip's index and its sRGB pixels, uint8 [F, H, W, 3], or raise `Rejected`.

    The source is decoded once. A frame is held only until the last clip that needs it is complete,
    so memory does not grow with the source's length.
    """
    ending_at = defaultdict(list)
    needed_until: defaultdict[int, dict[Scaling, int]] = defaultdict(dict)
    for index, clip in sorted(enumerate(clips), key=lambda pair: pair[1].frames[-1]):
        ending_at[clip.frames[-1]].append(index)
        for frame in clip.frames:
            needed_until[frame][clip.scaling] = clip.frames[-1]
    request = FrameRequest(
        {frame: tuple(needed_until[frame]) for frame in sorted(needed_until)}, threads
    )

    held: dict[tuple[int, Scaling], NDArray[np.uint8]] = {}
    for frame, scaled in zip(request.scalings, _frames(source, request, decoder), strict=True):
        held.update(((frame, scaling), pixels_HWC) for scaling, pixels_HWC in scaled.items())
        if frame not in ending_at:
            continue
        check_unchanged(source)  # before a clip leaves, to be stored under this source's key
        for index in ending_at[frame]:
            clip = clips[index]
            yield index, _assemble(clip, [held[number, clip.scaling] for number in clip.frames])
        held = {key: pixels for key, pixels in held.items() if needed_until[key[0]][key[1]] > frame}


def _frames(source: Source, request: FrameRequest, decoder: Decoder) -> Iterator[Scaled]:
    try:
        yield from read_frames(source, request, decoder)
    except Rejected as error:
        check_blame(error, decoder)
        raise


def _assemble(clip: Clip, frames_HWC: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    (top, left), (height, width) = clip.crop_yx, clip.size_hw
    pixels_FHWC = np.empty((*clip.shape, 3), np.uint8)
    for slot_HWC, frame_HWC in zip(pixels_FHWC, frames_HWC, strict=True):
        cropped_HWC = frame_HWC[top : top + height, left : left + width]
        slot_HWC[...] = cropped_HWC[:, ::-1] if clip.flip else cropped_HWC
    return pixels_FHWC
