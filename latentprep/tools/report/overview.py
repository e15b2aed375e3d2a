"""The sections that sum up the whole folder."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from latentprep.store.folder import REJECTED_FILE
from latentprep.store.rows import Row
from latentprep.tools.report.facts import Fault
from latentprep.tools.report.markup import Content, Markup, count_of, section, tag
from latentprep.tools.report.site import WARNINGS_FILE
from latentprep.tools.report.survey import Survey
from latentprep.tools.report.wording import FAULTS, REJECTIONS

_MESSAGES_PER_REASON = 20


@dataclass
class Rejections:
    counts: Counter[str] = field(default_factory=Counter)
    messages: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Rejections":
        rejections = cls()
        for row in rows:
            rejections.counts[row["reason"]] += 1
            if rejections.counts[row["reason"]] <= _MESSAGES_PER_REASON:
                rejections.messages[row["reason"]].append(row["message"])
        return rejections


def totals(survey: Survey, rejections: Rejections) -> Markup:
    counts, warned = survey.totals, len(survey.with_faults)
    kinds = [count_of(counts[f"{kind}s"], kind) for kind in ("clip", "still") if counts[f"{kind}s"]]
    sizes = {(bucket.height, bucket.width) for bucket in survey.buckets}
    tiles = (
        ("Samples", survey.num_rows, ", ".join(kinds) or "with no pixels", ""),
        ("Sources", survey.num_sources, f"{count_of(counts['frames'], 'frame')} taken", ""),
        ("Buckets", len(survey.buckets), f"in {count_of(len(sizes), 'size')}", ""),
        ("With warnings", warned, f"{warned / max(1, survey.num_rows):.1%} of samples", "warn"),
        ("Rejected", rejections.counts.total(), count_of(len(rejections.counts), "reason"), "bad"),
    )
    return tag(
        "dl.totals.panel",
        (
            tag(
                "div",
                tag("dt", name),
                tag(f"dd.figure.{tone if count else ''}", f"{count:,}"),
                tag("dd.note", note),
            )
            for name, count, note, tone in tiles
        ),
    )


def warnings(survey: Survey) -> Markup:
    def note_on(fault: Fault) -> str:
        if survey.faults[fault]:
            return FAULTS[fault][1]
        return "None found." if survey.was_checked(fault) else "Not checked: this run cannot tell."

    tiles = [
        tag(
            "button.fault.panel",
            tag("span.title", FAULTS[fault][0], tag("span.count", f"{len(numbers):,}")),
            tag("span.note", note_on(fault)),
            data_fault=fault.value,
            disabled=not numbers,
        )
        for fault, numbers in survey.faults.items()
    ]
    note: list[Content] = ["All are listed in ", tag("a", WARNINGS_FILE, href=WARNINGS_FILE), "."]
    if unmeasured := survey.totals["unmeasured"]:
        note.append(f" The pixels of {count_of(unmeasured, 'sample')} were not measured.")
    return section("warnings", "Warnings", note, tag("div.faults", tiles))


def rejected(rejections: Rejections) -> Markup:
    def group(reason: str, count: int) -> Markup:
        title, fix = REJECTIONS.get(reason, (reason, ""))
        messages, rest = rejections.messages[reason], count - len(rejections.messages[reason])
        more = tag("p.note", f"And {rest:,} more in {REJECTED_FILE}.") if rest else None
        return tag(
            "details",
            tag("summary", tag("span.count", f"{count:,}"), tag("b", title), tag("span.note", fix)),
            tag("ul", (tag("li", message) for message in messages)),
            more,
            open=rejections.counts.total() <= 8,
        )

    groups = [group(*pair) for pair in rejections.counts.most_common()]
    note = "These are not in the dataset." if groups else "None."
    return section(
        "rejected", "Rejected inputs", note, tag("div.panel", groups) if groups else None
    )


def settings(info: dict[str, Any]) -> Markup:
    parts = {
        "Model": info.get("model"),
        "Latents": info.get("latents"),
        "Text": info.get("text"),
        "Options": info.get("options"),
        "Options of the text pass": info.get("text_options"),
    }
    panels = (
        tag("div.panel", tag("h3", title), tag("dl", _entries(values, title.startswith("Options"))))
        for title, values in parts.items()
        if values
    )
    note = "As dataset_info.json records them."
    return section("settings", "Model and settings", note, tag("div.settings", panels))


def _entries(values: dict[str, Any], are_flags: bool) -> Iterator[Content]:
    for name, value in values.items():
        if value is None or value == [] or (are_flags and value is False):
            continue
        if name in ("shift", "scale") and isinstance(value, list):
            value = f"{min(value):.3g} to {max(value):.3g}, by channel"
        yield tag("dt", name), tag("dd", _plain(value))


def _plain(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    return value if isinstance(value, str) else json.dumps(value)
