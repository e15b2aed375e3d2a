"""A planned sample."""

from dataclasses import dataclass

from latentprep.media.clips import Clip
from latentprep.media.info import Decoder, Source
from latentprep.plan.settings import Settings
from latentprep.sources.item import Item


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One row of the manifest: one clip, at one size, with one caption."""

    item: Item
    settings: Settings
    source: Source
    clip: Clip
    decoder: Decoder
    caption: str
    shuffled_captions: tuple[str, ...]
