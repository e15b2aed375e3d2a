"""zlib's CRC-32, faster on long inputs, where zlib takes longer than loading the tensor."""

import zlib

import numpy as np
from numpy.typing import NDArray

try:
    from zlib_ng import zlib_ng  # type: ignore[import-not-found, unused-ignore]
except ImportError:
    zlib_ng = None  # type: ignore[assignment, unused-ignore]

# x^91639 + x^41678 + 1 is a multiple of CRC-32's polynomial, and so is its eighth power, whose
# terms lie whole bytes apart. So a byte can be cleared, with no change to the checksum, by XORing
# it into the two bytes that lie this far after it.
_NEAR, _FAR = 91639 - 41678, 91639
_STRIDE = 4 * _NEAR  # so that the window stays in the processor's cache


def crc32(data: NDArray[np.uint8]) -> int:
    """Use the processor's own instructions if the extra `fast-crc` is installed."""
    return int(zlib_ng.crc32(data.data)) if zlib_ng else folded_crc32(data)


def folded_crc32(data: NDArray[np.uint8]) -> int:
    """Fold all of `data` onto its last bytes, and give zlib only those."""
    if len(data) < 4 * _FAR:
        return zlib.crc32(data.data)
    window = np.empty(_FAR + _STRIDE, np.uint8)
    window[:_FAR] = data[:_FAR]
    window[:4] ^= 0xFF  # CRC-32 starts from a register of ones
    for start in range(_FAR, len(data), _STRIDE):
        _take_in(window, data[start : start + _STRIDE])
    return zlib.crc32(window[:_FAR].data, 0xFFFFFFFF)  # which is a register of zeros


def _take_in(window: NDArray[np.uint8], more: NDArray[np.uint8]) -> None:
    """Append bytes to the window's first `_FAR`, and clear as many from its front."""
    for start in range(0, len(more), _NEAR):
        block = more[start : start + _NEAR]
        end = start + len(block)
        cleared, near = window[start:end], window[start + _NEAR : end + _NEAR]
        np.bitwise_xor(block, cleared, out=window[start + _FAR : end + _FAR])
        near ^= cleared
    window[:_FAR] = window[len(more) : len(more) + _FAR]
