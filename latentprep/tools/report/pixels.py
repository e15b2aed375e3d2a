"""A row's pixels, from its source or from the copy that the run saved."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from latentprep.core.errors import Rejected
from latentprep.media.clips import Clip, read_clips
from latentprep.media.info import Size, Source
from latentprep.media.probe import probe
from latentprep.media.read import choose_decoder
from latentprep.store.folder import OutputFolder
from latentprep.store.rows import Row
from latentprep.tools.recorded import recorded_clip, recorded_source

Pixels = NDArray[np.uint8]  # sRGB, [F, H, W, 3]


@dataclass(frozen=True)
class SourceReader:
    """Reads the rows that share the source of `row`, which is hashed once for all of them."""

    folder: OutputFolder
    row: Row

    @cached_property
    def _source(self) -> Source | Rejected:
        try:
            return recorded_source(self.folder, self.row)
        except Rejected as error:
            return error

    def clip(self, row: Row) -> Pixels:
        """Return what the encoder saw, or raise `Rejected`."""
        return self._read(recorded_clip(row))

    def whole_frame(self, row: Row, size_hw: Size) -> Pixels:
        """Return the clip's first frame before the crop and the flip, or raise `Rejected`."""
        return self._read(_uncropped(recorded_clip(row).first_frame(), size_hw))

    def _read(self, clip: Clip) -> Pixels:
        if isinstance(self._source, Rejected):
            raise self._source
        ((_, pixels_FHWC),) = read_clips(self._source, [clip], self.row["origin"]["decoder"], 1)
        return pixels_FHWC


def saved_clip(folder: OutputFolder, row: Row) -> Pixels:
    """Return the row's MP4, which is lossy, or its PNG, or raise `Rejected`."""
    clip = recorded_clip(row)
    path = row["video"] or (len(clip.frames) == 1 and row["image"])
    if not path:
        raise Rejected("no copy of it was saved.")
    saved = probe(folder.root / path)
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
