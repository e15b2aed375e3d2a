"""The plan of encode_text.py: new text for every input, beside whatever pixels a folder has."""

from collections.abc import Sequence
from dataclasses import replace

from latentprep.data.catalog import try_probe
from latentprep.errors import Reason, Rejected
from latentprep.hashing import digest
from latentprep.media.info import Source
from latentprep.plan.captions import final_caption, shuffled_captions
from latentprep.plan.sample import TEXT_KINDS, File, text_files
from latentprep.run.plan import Plan
from latentprep.run.recall import Recall
from latentprep.sources.item import Item
from latentprep.store.folder import OutputFolder
from latentprep.store.rows import Draft, Row, named_files
from latentprep.store.scratch import DiskDict

_STILL_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".bmp", ".tif", ".tiff")
_CAPTION_REASONS = (Reason.BAD_CAPTION, Reason.NO_CAPTION, Reason.NON_FINITE)


def plan_text(plan: Plan, folder: OutputFolder, recall: Recall) -> None:
    """The media need not be on this machine. Where it is, a changed file loses its old pixels."""
    catalog, outputs = plan.dataset._catalog, plan.outputs
    clips: DiskDict[str, dict[str, Row]] = DiskDict()
    for row in folder.rows():
        if row["origin"]:  # by clip, since several captions may share one
            name = digest(row["dataset"], row["source"])
            clips[name] = clips.get(name, {}) | {digest(row["origin"]): row}
    has_pixels = bool(clips)
    rejections = {(row["dataset"], row["source"]): row for row in folder.rejected_rows()}

    for position, item in enumerate(catalog.listing.items):
        if item.problem:
            plan.rejected[position] = item.problem.about(item.source)
            continue
        rows = list(clips.get(digest(item.dataset, item.source), {}).values())
        source = _probe(item, recall) if rows or outputs.image_template else None
        kind = source.info.kind if source else rows[0]["origin"]["kind"] if rows else None
        is_still = kind == "still" if kind else _has_a_still_name(item)
        settings = catalog.settings_of(item)
        captions = (
            final_caption(item.caption, settings),
            *shuffled_captions(item, settings, catalog.seed),
        )
        text = Draft(
            item=item,
            captions=captions,
            files=tuple(text_files(captions, is_still, outputs)),
        )

        if not has_pixels:
            plan.accept(position, [text], samples=())
        elif drafts := _with_pixels(text, rows, source, folder):
            plan.accept(position, drafts, samples=())
        else:  # a row without latents would stop a trainer that reads this folder
            plan.make_for_later(text.files)
            plan.rejected[position] = _not_encoded(
                item, rejections.get((item.dataset, item.source))
            )


def _has_a_still_name(item: Item) -> bool:
    """A wrong guess costs little: the run that sees the file encodes its caption again."""
    return item.path.suffix.lower() in _STILL_SUFFIXES


def _probe(item: Item, recall: Recall) -> Source | None:
    for task in recall.probes_needed([item.path]):
        recall.remember_probe(task, try_probe(item.path))
    result = recall.probe_of(item.path)
    return result if isinstance(result, Source) else None


def _with_pixels(
    text: Draft, rows: Sequence[Row], source: Source | None, folder: OutputFolder
) -> list[Draft]:
    """Return a draft for each of an input's old clips, or none if any of them is stale or lost."""
    drafts = []
    for row in rows:
        files = [
            File(kind, folder.index.key_of(path) or "", variant)
            for kind, variant, path in named_files(row)
            if kind not in TEXT_KINDS
        ]
        if not all(file.key for file in files) or (
            source and source.sha256 != row["origin"]["sha256"]
        ):
            return []
        drafts.append(
            replace(
                text,
                files=(*text.files, *files),
                metadata=row["metadata"],
                origin=row["origin"],
                flip_chance=row["training"].get("flip_chance", 0.0),
            )
        )
    return drafts


def _not_encoded(item: Item, earlier: Row | None) -> Rejected:
    if earlier and earlier["reason"] not in _CAPTION_REASONS:
        return Rejected(earlier["message"], Reason(earlier["reason"]))
    message = "is new or has changed, so only its text is cached. Run prepare_dataset.py."
    return Rejected(message, Reason.NOT_ENCODED).about(item.source)
