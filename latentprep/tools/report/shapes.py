"""The sections with plots: buckets, what was done to the sources, and the latents' channels."""

import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

from latentprep.tools.report.markup import Content, Markup, count_of, percent, section, tag
from latentprep.tools.report.plots import Bins, bucket_plot, channel_plot, histogram
from latentprep.tools.report.survey import Survey
from latentprep.tools.report.wording import factor

if TYPE_CHECKING:
    from latentprep.tools.report.latents import Channels

_MAX_LISTED_BUCKETS = 200
# A third of an octave each, with 1 in the middle of a bin.
_FACTOR_EDGES = [2 ** ((step - 0.5) / 3) for step in range(-9, 11)]
_FACTOR_TICKS = {value: factor(value) for value in (0.25, 1, 4)}


def buckets(survey: Survey) -> Markup | None:
    if not (counts := {bucket: len(numbers) for bucket, numbers in survey.buckets.items()}):
        return None
    largest = sorted(counts, key=lambda bucket: (-counts[bucket], bucket))[:_MAX_LISTED_BUCKETS]
    entries = (
        tag(
            "button",
            tag("span", str(bucket)),
            tag(
                "span.meter",
                tag("i", style=f"width:{percent(counts[bucket] / counts[largest[0]])}"),
            ),
            tag("span", f"{counts[bucket]:,}"),
            data_bucket=str(bucket),
        )
        for bucket in largest
    )
    rest = len(counts) - len(largest)
    plot = _panel(
        "Aspect ratio against frames",
        "A bubble's area is its number of samples.",
        bucket_plot(counts),
    )
    listing = _panel(
        "Samples in each bucket",
        f"{count_of(rest, 'smaller bucket')} not listed."
        if rest
        else "Width by height, and length.",
        tag("div.listing", entries),
    )
    return section(
        "buckets", "Buckets", "Choose one to see its samples.", tag("div.buckets", plot, listing)
    )


def changes(survey: Survey) -> Markup | None:
    panels = []
    for name, title, bins in _histograms(survey):
        if values := survey.values[name]:
            low, middle, high = map(
                bins.describe, (min(values), statistics.median(values), max(values))
            )
            note = f"All {low}" if low == high else f"Median {middle}, from {low} to {high}"
            panels.append(_panel(title, note, histogram(values, bins)))
    note = "What fitting the buckets did to the sources. Look twice at the amber bars."
    return section("changes", "Changes", note, tag("div.histograms", panels)) if panels else None


def channels(measured: "Channels | None") -> Markup | None:
    if not measured:
        return None
    note = (
        f"From {count_of(measured.num_latents, 'latent')}. A denoiser expects means near 0 and "
        "deviations near 1."
    )
    plot = _panel(
        "Each channel after scaling",
        "Its mean, and one standard deviation either way.",
        channel_plot(measured.means, measured.deviations),
    )
    return section("latents", "Latents", note, plot)


def _histograms(survey: Survey) -> Iterator[tuple[str, str, Bins]]:
    speed = Bins(
        edges=_FACTOR_EDGES,
        ticks=_FACTOR_TICKS,
        describe=factor,
        is_harmful=lambda speed: not 0.75 <= speed <= 1.3,
    )
    yield "speed", f"Speed at {survey.target_fps:.4g} fps", speed
    crop = Bins(
        edges=[step * 0.04 for step in range(21)],
        ticks={0: "0", 0.2: "20%", 0.4: "40%", 0.6: "60%", 0.8: "≥80%"},
        describe="{:.0%}".format,
        is_harmful=lambda share: share > 0.32,
    )
    yield "cropped_share", "Cropped away", crop
    enlargement = Bins(
        edges=_FACTOR_EDGES, ticks=_FACTOR_TICKS, describe=factor, is_harmful=lambda x: x > 1.2
    )
    yield "enlargement", "Enlargement", enlargement
    limit = survey.max_tokens or 0
    tokens = Bins(
        edges=[limit * step / 16 for step in range(21)],
        ticks={0: "0", limit // 2: str(limit // 2), limit: f"limit {limit}"},
        describe="{:,.0f}".format,
        is_harmful=lambda count: count > limit,
    )
    yield "tokens", "Caption tokens", tokens


def _panel(title: str, note: str, content: Content) -> Markup:
    return tag("figure.panel", tag("figcaption", tag("h3", title), tag("p.note", note)), content)
