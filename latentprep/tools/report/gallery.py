"""The sections that show single samples: the gallery, and the latents that were decoded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from latentprep.core.errors import Reason, Rejected
from latentprep.media.info import Size
from latentprep.store.rows import Row
from latentprep.tools.report.exhibits import Exhibit
from latentprep.tools.report.facts import Fault, bucket_of, reshaping_of
from latentprep.tools.report.markup import Content, Markup, count_of, percent, section, tag
from latentprep.tools.report.site import Preview
from latentprep.tools.report.survey import Survey
from latentprep.tools.report.wording import FAULTS, TIMES, factor

if TYPE_CHECKING:
    from latentprep.tools.report.latents import RoundTrip

_CARDS_PER_PAGE = 24
_MAX_SHOWN_CHARACTERS = 4000  # of each part of a caption


def gallery(exhibits: Sequence[Exhibit], survey: Survey) -> Markup | None:
    if not exhibits:
        return None
    buckets = Counter(filter(None, (bucket_of(exhibit.row) for exhibit in exhibits)))
    faults = Counter(fault for exhibit in exhibits for fault in exhibit.faults)
    filters = tag(
        "div.filters",
        tag(
            "input",
            id="search",
            type="search",
            placeholder="Search captions and file names",
            aria_label="Search",
        ),
        tag(
            "select",
            tag("option", "All buckets", value=""),
            (tag("option", f"{b} ({buckets[b]})", value=str(b)) for b in sorted(buckets)),
            id="bucket",
            aria_label="Bucket",
        ),
        tag(
            "select",
            tag("option", "With or without warnings", value=""),
            tag("option", "Any warning", value="any"),
            (
                tag("option", f"{FAULTS[f][0]} ({faults[f]})", value=f.value)
                for f in Fault
                if faults[f]
            ),
            id="fault",
            aria_label="Warning",
        ),
        tag("output.note", id="matches"),
    )
    note = "The source with its crop, and the clip as the encoder saw it."
    if len(exhibits) < survey.num_rows:
        note += (
            f" Filters search these {len(exhibits):,} of {survey.num_rows:,} samples, which favour "
            "warnings and rare buckets."
        )
    cards = (_card(e, survey, hidden=n >= _CARDS_PER_PAGE) for n, e in enumerate(exhibits))
    return section(
        "gallery",
        "Gallery",
        note,
        filters,
        tag("div.cards", cards, id="cards", data_page=_CARDS_PER_PAGE),
        tag("button", "Show more", id="more", hidden=True),
    )


def decoded(trips: Sequence["RoundTrip"]) -> Markup | None:
    def card(trip: "RoundTrip") -> Markup:
        size_hw = _size_of(trip.row)
        before = "Input, from its lossy copy" if trip.is_against_copy else "Input"
        psnr = "No PSNR without the input" if trip.psnr is None else f"PSNR {trip.psnr:.1f} dB"
        return tag(
            "article.card.panel",
            tag(
                "div.pair",
                _view(before, trip.before, size_hw),
                _view("Decoded", trip.after, size_hw),
            ),
            tag(
                "div.about",
                _name(trip.row),
                tag("p.chips", tag("span.psnr", psnr), tag("span", str(bucket_of(trip.row)))),
            ),
        )

    note = "Each latent's mean, run back through the VAE."
    return (
        section("decoded", "Decoded", note, tag("div.cards.wide", map(card, trips)))
        if trips
        else None
    )


def _card(exhibit: Exhibit, survey: Survey, hidden: bool) -> Markup:
    row, pair = exhibit.row, None
    if exhibit.source_frame and exhibit.clip:
        height, width = row["origin"]["size_hw"]
        pair = tag(
            "div.pair",
            _view(
                f"Source, {width}{TIMES}{height}", exhibit.source_frame, (height, width), _crop(row)
            ),
            _view(str(bucket_of(row)), exhibit.clip, _size_of(row)),
        )
    chips = tag(
        "p.chips", _fault_chips(exhibit), (tag("span", fact) for fact in _facts(row, survey))
    )
    return tag(
        "article.card.panel",
        pair,
        tag("div.about", _name(row), _caption(exhibit), chips),
        data_in=str(bucket_of(row) or ""),
        data_faults=" ".join(exhibit.faults),
        hidden=hidden,
    )


def _view(
    label: str, preview: Preview | Rejected, size_hw: Size, overlay: Content = None
) -> Markup:
    if isinstance(preview, Rejected):
        words = {Reason.MISSING: "is gone", Reason.CHANGED: "has changed"}
        why = words.get(preview.reason, "is unreadable")
        shown = tag("span.absent", f"Source {why}", title=str(preview))
    elif preview.video:
        # The script sets both addresses when they are needed: a video has no lazy loading.
        shown = tag(
            "video",
            data_src=preview.video,
            data_poster=preview.picture,
            muted=True,
            loop=True,
            playsinline=True,
        )
    else:
        shown = tag("img", src=preview.picture, alt=label, loading="lazy")
    frame = tag("div.frame", shown, overlay, style=f"--ratio:{size_hw[1] / size_hw[0]:.4f}")
    return tag("figure", tag("div.stage", frame), tag("figcaption.note", label))


def _crop(row: Row) -> Markup:
    (top, left), (height, width) = row["origin"]["crop_yx"], _size_of(row)
    full_height, full_width = row["origin"]["resized_hw"]
    shares = {
        "top": top / full_height,
        "left": left / full_width,
        "height": height / full_height,
        "width": width / full_width,
    }
    return tag("i.crop", style=";".join(f"{side}:{percent(s)}" for side, s in shares.items()))


def _name(row: Row) -> Markup:
    return tag("h3.source", row["source"], title=f"{row['source']}\nid: {row['id']}")


def _caption(exhibit: Exhibit) -> Markup:
    caption, kept = exhibit.row["prompt"], exhibit.kept_characters
    if kept is None:
        return tag("p.caption", _abridged(caption))
    title = "Cut off, from about here" if exhibit.cut_is_estimated else "Cut off"
    return tag(
        "p.caption", _abridged(caption[:kept]), tag("del", _abridged(caption[kept:]), title=title)
    )


def _abridged(text: str) -> str:
    half = _MAX_SHOWN_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} […] {text[-half:]}"


def _fault_chips(exhibit: Exhibit) -> Iterator[Markup]:
    details = {
        Fault.DUPLICATE: f" of {exhibit.original}",
        Fault.CUT_CAPTION: ", place estimated" if exhibit.cut_is_estimated else "",
    }
    for fault in exhibit.faults:
        name, advice = FAULTS[fault]
        yield tag("span.warn", name + details.get(fault, ""), title=advice)


def _facts(row: Row, survey: Survey) -> Iterator[str]:
    if row["origin"]:
        reshaping = reshaping_of(row, survey.target_fps)
        if reshaping.speed and abs(reshaping.speed - 1) > 0.02:
            yield f"{factor(reshaping.speed)} speed"
        if reshaping.cropped_share >= 0.01:
            yield f"{reshaping.cropped_share:.0%} cropped"
        if (stretch := max(reshaping.stretch, 1 / reshaping.stretch) - 1) > 0.02:
            yield f"{stretch:.0%} stretched"
        if reshaping.enlargement > 1.02:
            yield f"{factor(reshaping.enlargement)} enlarged"
        if row["origin"]["flip"]:
            yield "mirrored"
    if row["prompt_tokens"] is not None:
        yield count_of(row["prompt_tokens"], "token")


def _size_of(row: Row) -> Size:
    return row["metadata"]["height"], row["metadata"]["width"]
