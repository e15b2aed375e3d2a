"""A row's pixels, from its source or from the copy that the run saved."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from latentprep.core.errors import Rejected
from latentprep.core.location import Location
from latentprep.media.clips import Clip, read_clips
from latentprep.media.info import Size, Source
from latentprep.media.probe import probe
from latentprep.media.read import choose_decoder
from latentprep.plan.kinds import IMAGE, VIDEO
from latentprep.store.reader import FolderReader
from latentprep.store.schema import Row
from latentprep.tools.recorded import recorded_source

Pixels = NDArray[np.uint8]  # sRGB, [F, H, W, 3]


@dataclass(frozen=True)
class SourceReader:
    """Reads the rows that share the source of `row`, which is hashed once for all of them."""

    folder: FolderReader
    row: Row

    @cached_property
    def _source(self) -> Source | Rejected:
        try:
            return recorded_source(self.folder, self.row)
        except Rejected as error:
            return error

    def clip(self, row: Row) -> Pixels:
        """Return what the encoder saw, or raise `Rejected`."""
        return self._read(row.clip)

    def whole_frame(self, row: Row, size_hw: Size) -> Pixels:
        """Return the clip's first frame before the crop and the flip, or raise `Rejected`."""
        return self._read(_uncropped(row.clip.first_frame(), size_hw))

    def _read(self, clip: Clip) -> Pixels:
        if isinstance(self._source, Rejected):
            raise self._source
        assert self.row.origin
        ((_, pixels_FHWC),) = read_clips(self._source, [clip], self.row.origin.decoder, 1)
        return pixels_FHWC


def saved_clip(folder: FolderReader, row: Row) -> Pixels:
    """Return the row's MP4, which is lossy, or its PNG, or raise `Rejected`."""
    clip = row.clip
    path = row.path(VIDEO) or (len(clip.frames) == 1 and row.path(IMAGE))
    if not path:
        raise Rejected("no copy of it was saved.")
    saved = probe(Location(folder.root / path))
    if saved.info.num_frames != len(clip.frames):
        raise Rejected.damaged("its saved copy has another length")
    whole = replace(_uncropped(clip, clip.size_hw), frames=tuple(range(len(clip.frames))))
    ((_, pixels_FHWC),) = read_clips(saved, [whole], choose_decoder(saved.info, "auto"), 1)
    return pixels_FHWC


def attempt(read: Callable[[], Pixels]) -> Pixels | Rejected:
    try:
        return read()
    except Rejected as error:
        return error


def _uncropped(clip: Clip, size_hw: Size) -> Clip:
    return replace(clip, resized_hw=size_hw, crop_yx=(0, 0), size_hw=size_hw, flip=False)
