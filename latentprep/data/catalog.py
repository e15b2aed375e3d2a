"""A dataset without torch: its items, their plans and their pixels."""

from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from latentprep.errors import Rejected
from latentprep.media.info import Decoder, DecoderChoice, FrameRequest, Source
from latentprep.media.probe import probe
from latentprep.media.read import choose_decoder, read_frames
from latentprep.plan.clip import Clip, ClipRules, plan_clip
from latentprep.plan.sample import Sample
from latentprep.sources.item import Listing


@dataclass(kw_only=True)
class Catalog:
    listing: Listing
    rules: ClipRules
    id_token: str
    decoder: DecoderChoice
    seed: int | None
    # Filled on demand. The main job fills it beforehand, from all its ranks.
    probes: dict[Path, Source | Rejected] = field(default_factory=dict)

    def unprobed_paths(self) -> list[Path]:
        paths = dict.fromkeys(item.path for item in self.listing.items if not item.problem)
        return [path for path in paths if path not in self.probes]

    def plan(self, index: int, draw: int = 0) -> Sample:
        """Plan an item, or raise `Rejected`. Without a seed, `draw` decides its crop and flip."""
        item = self.listing.items[index]
        if not item.problem and item.path not in self.probes:
            self.probes[item.path] = try_probe(item.path)
        source = item.problem or self.probes[item.path]
        if isinstance(source, Rejected):
            raise source.about(item.source)
        # Seeded by content, so that renaming or reordering files keeps their crops.
        rng = Random(draw if self.seed is None else f"{self.seed} {source.sha256}")
        try:
            return Sample(
                name=item.source,
                source=source,
                clip=plan_clip(source.info, self.rules, rng),
                decoder=choose_decoder(source.info, self.decoder),
                caption=f"{self.id_token} {item.caption}".strip(),
            )
        except Rejected as error:
            raise error.about(item.source) from error


def try_probe(path: Path) -> Source | Rejected:
    try:
        return probe(path)
    except Rejected as error:
        return Rejected(str(error), error.reason)  # without the frames that its traceback holds


def read_clip(source: Source, clip: Clip, decoder: Decoder, threads: int) -> NDArray[np.uint8]:
    """Return a clip's pixels as sRGB, uint8 [F, H, W, 3], or raise `Rejected`."""
    request = FrameRequest(
        indices=clip.frames, size_hw=clip.resized_hw, resampling=clip.resampling, threads=threads
    )
    (top, left), (height, width) = clip.crop_yx, clip.size_hw
    pixels_FHWC = np.empty((*clip.shape, 3), np.uint8)
    for slot_HWC, frame_HWC in zip(pixels_FHWC, read_frames(source, request, decoder), strict=True):
        cropped_HWC = frame_HWC[top : top + height, left : left + width]
        slot_HWC[...] = cropped_HWC[:, ::-1] if clip.flip else cropped_HWC
    return pixels_FHWC
