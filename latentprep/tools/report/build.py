"""Write a folder's report."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from latentprep.core.console import printable
from latentprep.core.errors import Rejected, RunError
from latentprep.core.hashing import stamp_of
from latentprep.store.reader import MANIFEST_FILE, FolderReader
from latentprep.store.schema import Json, Row
from latentprep.tools.recorded import recorded_model
from latentprep.tools.report.exhibits import Exhibit, add_pictures, mark_cuts
from latentprep.tools.report.page import render_page
from latentprep.tools.report.plots import histograms
from latentprep.tools.report.site import Site
from latentprep.tools.report.survey import Rejections, Survey, draw

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_MEASURED_LATENTS = 128


@dataclass(frozen=True, slots=True)
class Decoding:
    count: int
    device: "torch.device"


@dataclass
class _Excerpt:
    """The rows that the page shows or names, by number. A second pass collects them."""

    rows: dict[int, Row] = field(default_factory=dict)
    names: dict[int, tuple[str, str]] = field(default_factory=dict)  # id and source

    @classmethod
    def of(cls, folder: FolderReader, whole: set[int], named: set[int]) -> "_Excerpt":
        excerpt = cls()
        # The survey has checked every row, so only the wanted ones are parsed again.
        with (folder.root / MANIFEST_FILE).open("rb") as manifest:
            for number, line in enumerate(filter(bytes.strip, manifest)):
                if number in whole or number in named:
                    row = Row.from_json(json.loads(line))
                    excerpt.names[number] = row.id, row.source
                    if number in whole:
                        excerpt.rows[number] = row
        return excerpt


def write_report(root: Path, num_samples: int, decoding: Decoding | None) -> None:
    folder = FolderReader.finished(root)
    stamp, info, site = stamp_of(root / MANIFEST_FILE), folder.info, Site(root / "report")
    vae = recorded_model(folder).vae if decoding else None  # first, since it may be refused

    assert info.fps
    survey = Survey.of(folder.rows(), info.fps, info.text["max_tokens"] if info.text else None)
    shown = survey.choose_for_gallery(num_samples)
    measured = draw(survey.with_latents, _MEASURED_LATENTS)
    to_decode = sorted(draw(survey.with_latents, decoding.count if decoding else 0))
    named = survey.with_faults | set(survey.originals.values())
    excerpt = _Excerpt.of(folder, {*shown, *measured, *to_decode}, named)
    rejections = Rejections(folder.rejected_rows())
    if stamp_of(root / MANIFEST_FILE) != stamp:
        raise RunError(f"{root}: a run replaced its {MANIFEST_FILE} meanwhile. Try again.")

    exhibits = _exhibits(folder, site, survey, excerpt, shown)
    channels, trips = None, list["latents.RoundTrip"]()
    if measured:
        from latentprep.tools.report import latents  # torch takes seconds to import

        channels = latents.measure_channels(folder, (excerpt.rows[n] for n in measured))
        if decoding and vae:
            rows = [excerpt.rows[number] for number in to_decode]
            trips += latents.round_trips(
                folder, rows, vae, decoding.device, site, survey.target_fps
            )
    page = render_page(
        root,
        info=info,
        survey=survey,
        rejections=rejections,
        histograms=list(histograms(survey)),
        exhibits=exhibits,
        channels=channels,
        round_trips=trips,
    )
    site.publish(page, _warning_rows(survey, excerpt))
    psnrs = [trip.psnr for trip in trips if trip.psnr is not None]
    print(*_summary(survey, rejections, psnrs), printable(f"Open {site.page}"), sep="\n")


def _summary(survey: Survey, rejections: Rejections, psnrs: list[float]) -> Iterator[str]:
    faults = (f"{len(rows)} {fault.value}" for fault, rows in survey.faults.items() if rows)
    yield (
        f"{survey.num_rows} samples, {rejections.counts.total()} rejected. "
        f"Warnings: {', '.join(faults) or 'none'}."
    )
    if psnrs:
        mean, least = fmean(psnrs), min(psnrs)
        yield f"PSNR of {len(psnrs)} decoded: mean {mean:.1f} dB, least {least:.1f} dB."


def _exhibits(
    folder: FolderReader, site: Site, survey: Survey, excerpt: _Excerpt, numbers: Sequence[int]
) -> list[Exhibit]:
    exhibits = [
        Exhibit(
            row=excerpt.rows[n],
            faults=survey.faults_at(n),
            original=excerpt.names[survey.originals[n]][1] if n in survey.originals else None,
        )
        for n in numbers
    ]
    add_pictures(folder, exhibits, site, survey.target_fps)
    if survey.max_tokens:
        mark_cuts(folder, exhibits, survey.max_tokens)
    if lost := [e.source_frame for e in exhibits if isinstance(e.source_frame, Rejected)]:
        logger.warning("The gallery lacks %d of its sources, such as %s", len(lost), lost[0])
    return exhibits


def _warning_rows(survey: Survey, excerpt: _Excerpt) -> Iterator[Json]:
    for number in sorted(survey.with_faults):
        (row_id, source), original = excerpt.names[number], survey.originals.get(number)
        yield {
            "id": row_id,
            "source": source,
            "warnings": survey.faults_at(number),
            "duplicate_of": None if original is None else excerpt.names[original][0],
        }
