"""Plots as SVG. Positions are shares, so a plot fits any width and its text keeps its size."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latentprep.tools.report.facts import Bucket
from latentprep.tools.report.markup import Content, Markup, count_of, percent, tag

Ticks = Iterable[tuple[float, str]]  # from the left or the bottom

_MAX_BUBBLES = 300
_RATIOS = ((1, 8), (1, 4), (2, 5), (9, 16), (3, 4), (1, 1), (4, 3), (16, 9), (5, 2), (4, 1), (8, 1))


@dataclass(frozen=True, kw_only=True)
class Bins:
    """Bins of equal width on the page. The outer two also take what lies beyond them."""

    edges: Sequence[float]  # a bin includes its upper edge
    ticks: Mapping[float, str]
    describe: Callable[[float], str]
    is_harmful: Callable[[float], bool]  # asked of a bin's middle


def histogram(values: Sequence[float], bins: Bins) -> Markup:
    edges, size = bins.edges, len(bins.edges) - 1
    counts = np.bincount(np.searchsorted(edges[1:-1], values), minlength=size).tolist()
    top = _round_up(max(counts))
    bars = []
    for number, count in enumerate(counts):
        low, high = edges[number : number + 2]
        span = f"{bins.describe(low)} to {bins.describe(high)}"
        span = {0: f"Up to {bins.describe(high)}", size - 1: f"Over {bins.describe(low)}"}.get(
            number, span
        )
        height = max(count / top, 0.02)  # one sample in a million must still show
        bar = tag(
            "rect.harmful" if bins.is_harmful((low + high) / 2) else "rect",
            tag("title", f"{span}: {count_of(count, 'sample')}"),
            x=percent((number + 0.08) / size),
            y=percent(1 - height),
            width=percent(0.84 / size),
            height=percent(height),
            rx=1.5,
        )
        bars += [bar] if count else []
    places = np.interp(list(bins.ticks), edges, np.linspace(0, 1, size + 1))
    levels = [(share, _short(top * share)) for share in (0, 0.5, 1)]
    return _plot(bars, zip(places, bins.ticks.values(), strict=True), levels)


def bucket_plot(counts: Mapping[Bucket, int]) -> Markup:
    """Aspect ratio against length, with a bubble's area for its samples."""
    largest = sorted(counts, key=counts.__getitem__, reverse=True)[:_MAX_BUBBLES]
    reach = max(0.7, *(1.15 * abs(math.log(b.width / b.height)) for b in largest))
    lengths = sorted({bucket.frames for bucket in largest})

    def across(ratio: float) -> float:
        return 0.5 + math.log(ratio) / reach / 2

    up = {frames: (number + 0.5) / len(lengths) for number, frames in enumerate(lengths)}
    bubbles = (
        tag(
            "circle",
            tag("title", f"{bucket}: {count_of(counts[bucket], 'sample')}"),
            cx=percent(across(bucket.width / bucket.height)),
            cy=percent(1 - up[bucket.frames]),
            r=round(max(3, 20 * math.sqrt(counts[bucket] / counts[largest[0]])), 1),
            data_bucket=str(bucket),
        )
        for bucket in largest
    )
    ratios = [(across(w / h), f"{w}:{h}") for w, h in _RATIOS if 0 <= across(w / h) <= 1]
    named = lengths[:: math.ceil(len(lengths) / 10)]
    return _plot(bubbles, ratios, [(up[n], "still" if n == 1 else str(n)) for n in named])


def channel_plot(means: Sequence[float], deviations: Sequence[float]) -> Markup:
    """A dot for each channel's mean, on a line of one standard deviation either way."""
    pairs, size = list(zip(means, deviations, strict=True)), len(means)
    reach = max(2, math.ceil(max(abs(mean) + deviation for mean, deviation in pairs)))

    def down(value: float) -> str:
        return percent(0.5 - value / reach / 2)

    def mark(channel: int, mean: float, deviation: float) -> Markup:
        x = percent((channel + 0.5) / size)
        return tag(
            "g.channel.thin" if size > 48 else "g.channel",
            tag("title", f"Channel {channel}: mean {mean:.3f}, deviation {deviation:.3f}"),
            tag("line", x1=x, x2=x, y1=down(mean - deviation), y2=down(mean + deviation)),
            tag("circle", cx=x, cy=down(mean), r=2 if size > 48 else 3.5),
        )

    names = [((n + 0.5) / size, str(n)) for n in range(0, size, math.ceil(size / 16))]
    levels = [(step / 4, f"{reach * (step / 2 - 1):g}") for step in range(5)]
    return _plot([mark(channel, *pair) for channel, pair in enumerate(pairs)], names, levels)


def _plot(marks: Content, across: Ticks, up: Ticks) -> Markup:
    axes = [tag("text.x", label, x=percent(place), y="100%", dy=18) for place, label in across]
    for place, label in up:
        y = percent(1 - place)
        axes += tag("line.grid", x2="100%", y1=y, y2=y), tag("text.y", label, x=-8, y=y, dy=4)
    return tag("div.plot", tag("svg", axes, marks))


def _round_up(value: float) -> int:
    """Return a round, even number that is no smaller."""
    unit: int = 10 ** max(0, math.floor(math.log10(max(value, 1))))
    return next(unit * step for step in (2, 4, 6, 8, 10) if unit * step >= value)


def _short(count: float) -> str:
    for unit, letter in ((10**6, "M"), (10**3, "k")):
        if count >= unit:
            return f"{count / unit:g}{letter}"
    return f"{count:g}"
