"""What one row says about its sample: how it was reshaped, and its faults."""

from dataclasses import dataclass
from enum import StrEnum

from latentprep.store.schema import Row

_MAX_BLACK_BRIGHTNESS = 0.03
_MIN_BAR_SHARE = 0.05


class Fault(StrEnum):
    """The values are part of the format of `warnings.jsonl`."""

    BLACK = "black"
    FROZEN = "frozen"
    BARS = "bars"
    DUPLICATE = "duplicate"
    EMPTY_CAPTION = "empty_caption"
    CUT_CAPTION = "cut_caption"
    NO_SOUND = "no_sound"


@dataclass(frozen=True, slots=True)
class Reshaping:
    speed: float | None  # of motion when played at the target rate; None without a rate
    cropped_share: float  # of the source's area
    enlargement: float  # along the side that grew most
    stretch: float  # the width's scale over the height's


def reshaping_of(row: Row, target_fps: float) -> Reshaping:
    origin, shape = row.origin, row.metadata
    assert origin
    assert shape
    (source_height, source_width), (height, width) = origin.size_hw, origin.resized_hw
    scale_y, scale_x = height / source_height, width / source_width
    return Reshaping(
        speed=target_fps / shape.fps if shape.fps and shape.num_frames > 1 else None,
        cropped_share=1 - shape.height * shape.width / (height * width),
        enlargement=max(scale_y, scale_x),
        stretch=scale_x / scale_y,
    )


def faults_of(row: Row, max_tokens: int | None) -> list[Fault]:
    """Return every fault but DUPLICATE and NO_SOUND, which take more than the row to find."""
    found = {
        Fault.EMPTY_CAPTION: not row.prompt.strip(),
        Fault.CUT_CAPTION: max_tokens and (row.prompt_tokens or 0) > max_tokens,
    }
    if row.metadata and (statistics := row.statistics):
        is_black = statistics["brightness"] <= _MAX_BLACK_BRIGHTNESS
        is_frozen = row.metadata.num_frames > 1 and statistics["motion"] == 0
        found[Fault.BLACK] = is_black
        found[Fault.FROZEN] = is_frozen and not is_black
        found[Fault.BARS] = statistics["bars"] >= _MIN_BAR_SHARE and not is_black
    return [fault for fault, is_found in found.items() if is_found]
