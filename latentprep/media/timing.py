"""Describe when a source's frames are shown."""

from collections.abc import Sequence


def uneven_ticks(ticks: Sequence[int]) -> tuple[int, ...] | None:
    """Return rising frame times, counted from the first, or None if the mean rate describes them.

    Phones jitter by a millisecond or so, which is not worth a number for each frame.
    """
    steps, span = len(ticks) - 1, ticks[-1] - ticks[0]
    offsets = tuple(tick - ticks[0] for tick in ticks)
    # Within a quarter of a frame, with both sides multiplied by 4 * steps.
    is_even = all(4 * abs(offset * steps - n * span) <= span for n, offset in enumerate(offsets))
    return None if is_even or len(set(offsets)) < len(offsets) else offsets
