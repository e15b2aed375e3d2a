"""Memory for batches, used again once the trainer lets go. Fresh pages cost more than reading."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

_MOST_SPARES = 4  # of each size, which is a power of two
_spares: dict[int, deque[NDArray[np.uint8]]] = {}


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if torch.cuda.is_available():
        return torch.empty(shape, dtype=dtype, pin_memory=True)  # torch reuses pinned memory
    num_bytes = math.prod(shape) * dtype.itemsize
    size = 1 << (num_bytes - 1).bit_length()
    spares = _spares.setdefault(size, deque(maxlen=_MOST_SPARES))
    try:
        block = spares.pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    lent = block[:num_bytes]  # lives as long as the tensor's storage, and so as any view of it
    weakref.finalize(lent, spares.append, block)
    return torch.from_numpy(lent).view(dtype).view(tuple(shape))
