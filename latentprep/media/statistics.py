"""Cheap facts about a clip's pixels, taken while they are in memory anyway."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Statistics = dict[str, Any]  # JSON values; a row's `statistics`


def measure(pixels_FHWC: NDArray[np.uint8]) -> Statistics:
    return {"brightness": round(float(pixels_FHWC[:, ::8, ::8].mean()) / 255, 3)}
