"""sd-scripts' cache: a latent file and a text file beside each of the user's pictures."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from latentprep.core.errors import Reason, UsageError
from latentprep.core.hashing import hash_file
from latentprep.core.location import Location
from latentprep.core.systems import real_path
from latentprep.media.info import OPAQUE
from latentprep.media.pictures import is_turned
from latentprep.plan.kinds import LOSS_MASK, PROMPT_EMBED, PROMPT_EXTRAS, VIDEO_LATENT, Kind
from latentprep.plan.settings import SD_SCRIPTS_BUCKETS
from latentprep.store.schema import Row
from latentprep.tools.export.mirror import Output, Place, was_filled_from
from latentprep.tools.export.needs import Job, Needs
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.sd_scripts_layouts import LAYOUTS, NpzLayout, latent_file, text_file
from latentprep.tools.export.source import ExportSource

Pictures = dict[Path, list[Row]]  # each one's rows, one for a bucket

_SETTINGS = (("size_rule", "sd-scripts"),)
_OTHER_BUCKETS = (
    "sd-scripts would not find latents in other buckets than its own, or take them for its own. "
    "Give the job its config, --layout kohya or --max_bucket_reso, and no other buckets, crops or "
    "flips."
)


def needs(job: Job) -> Needs:
    layout = _layout(f"{job.model_id}: is", job.family.name, job.options)
    items = list(job.usable_items())
    for settings in job.settings_of(items, _SETTINGS):
        is_own = settings.size_rule == "sd-scripts" and settings.fit == "center"
        if not is_own or settings.random_flip or settings.crop_bars:
            raise UsageError(_OTHER_BUCKETS)
    real_folder = cache(real_path)
    files = (_file(item.location, item.source) for item in items)
    pictures = [real_folder(file.parent) / file.name for file in files]
    _check_one_caption_each(zip(pictures, (item.caption for item in items), strict=True), layout)
    roots = {picture.parent for picture in pictures}.union(_filled_before(job, layout))
    found = [_place(root, layout) for root in sorted(roots)]
    return Needs(settings=_SETTINGS, places=lambda _: found)


def kinds(folder: ExportSource) -> list[Kind]:
    text = [PROMPT_EMBED, PROMPT_EXTRAS] if LAYOUTS[folder.family].text else []
    return [VIDEO_LATENT, LOSS_MASK, *text]


def check(folder: ExportSource, options: ExportOptions) -> None:
    layout = _layout(f"{folder.root}: holds latents of", folder.family, options)
    for row in folder.rows():
        assert row.origin
        clip = row.clip
        sides = zip(clip.resized_hw, clip.size_hw, strict=True)
        is_centred = clip.crop_yx == tuple((whole - kept) // 2 for whole, kept in sides)
        if clip.resampling not in OPAQUE or clip.flip or row.origin.bars or not is_centred:
            raise UsageError(f"{folder.root}: {_OTHER_BUCKETS}")
    captions = ((picture, row.prompt) for picture, row in _rows_with_pictures(folder))
    _check_one_caption_each(captions, layout)
    with ThreadPoolExecutor() as threads:
        list(threads.map(_check_unchanged, _pictures(folder).items()))


def places(folder: ExportSource) -> list[Place]:
    layout, by_folder = LAYOUTS[folder.family], dict[Path, Pictures]()
    for picture, rows in _pictures(folder).items():
        by_folder.setdefault(picture.parent, {})[picture] = rows
    return [
        replace(_place(root, layout), plan=partial(_outputs, folder, pictures))
        for root, pictures in by_folder.items()
    ]


def caveats(folder: ExportSource, options: ExportOptions) -> Iterator[str]:
    layout, pictures = LAYOUTS[folder.family], _pictures(folder)
    if flags := " ".join(_trainer_flags(folder, layout)):
        yield (
            f"sd-scripts checks little of a cache, so train with what it was made for: {flags}. "
            "Where its config has such a key, change that, since it overrides the flag."
        )
    if layout.text and any(row.tag_orders for row in folder.rows()):
        yield "Tag orders and alternative captions are left out: sd-scripts caches one caption."
    if layout.text and (long := [one for one, rows in pictures.items() if "\n" in rows[0].prompt]):
        yield (
            f"{len(long)} captions, such as that of {long[0]}, have several lines. The export has "
            "them all, and sd-scripts would read the first alone. To follow it, give the job its "
            "config or --layout kohya."
        )
    if bare := [row.source for row in folder.rejected_rows() if row.reason != Reason.UNUSED]:
        yield (
            f"{len(bare)} inputs that were left out, such as {bare[0]}, have no cache. sd-scripts "
            "still lists such pictures, and encodes them itself. Move them out of their folder."
        )
    if turned := list(filter(is_turned, pictures)):
        yield (
            f"{len(turned)} pictures, such as {turned[0]}, were turned upright by their EXIF. "
            "sd-scripts ignores that, and may encode them again as stored. Save them upright."
        )
    if layout.keys_have_sizes:
        return
    if any(rows[1:] for rows in pictures.values()):
        yield (
            "Some pictures have several buckets. For this model, sd-scripts reads those only from "
            "its pull request 2269 on, and encodes them again before that."
        )
    if old := [file for picture in pictures if (file := picture.with_suffix(".npz")).exists()]:
        yield (
            f"{len(old)} files, such as {old[0]}, are an older cache, which sd-scripts reads in "
            "place of the export. Move them away."
        )


def _layout(subject: str, family: str, options: ExportOptions) -> NpzLayout:
    if family not in LAYOUTS:
        raise UsageError(
            f"{subject} {family}, and the format sd-scripts is for SD 1.5, SDXL, Flux.1, SD 3.5 "
            "and Anima. Use another format."
        )
    if options.to:
        raise UsageError(
            f"{options.to}: sd-scripts reads its cache only from beside each picture. To have it "
            "written there, name no folder."
        )
    return LAYOUTS[family]


def _place(root: Path, layout: NpzLayout) -> Place:
    """Each model has names and a journal of its own, so several can share the pictures."""
    texts = [f"*{layout.text.suffix}"] if layout.text else []
    reserved = f"*_[0-9]*x*[0-9]_{layout.architecture}.npz", *texts
    return Place(root, f"sd-scripts-{layout.architecture}", reserved, is_in_place=True)


def _filled_before(job: Job, layout: NpzLayout) -> Iterator[Path]:
    """Yield the listed folders that hold our files, which must go if no picture there is usable."""
    folders = {folder for _, folder in job.listing.folders}
    folders.update(item.location.path.parent for item in job.listing.items if item.problem)
    for folder in folders:
        if isinstance(folder, Path) and was_filled_from(job.options.folder, _place(folder, layout)):
            yield real_path(folder)


def _outputs(folder: ExportSource, pictures: Pictures) -> Iterator[Output]:
    layout = LAYOUTS[folder.family]
    for picture, rows in pictures.items():
        assert rows[0].origin
        height, width = rows[0].origin.size_hw
        key = folder.key_of([folder.key_of_row(row) for row in rows], [])
        name = f"{picture.stem}_{width:04}x{height:04}_{layout.architecture}.npz"
        yield Output(name, key, partial(latent_file, folder, rows))
        if text := layout.text:
            yield Output(picture.stem + text.suffix, key, partial(text_file, folder, text, rows[0]))


def _file(location: Location, source: str) -> Path:
    if location.part or not isinstance(location.path, Path):
        raise UsageError(f"{source}: sd-scripts reads only local files. Unpack or download it.")
    return location.path


def _rows_with_pictures(folder: ExportSource) -> Iterator[tuple[Path, Row]]:
    real_folder = cache(real_path)
    for row in folder.rows():
        assert row.origin
        file = _file(Location.at(folder.root, row.origin.path), row.source)
        yield real_folder(file.parent) / file.name, row


def _pictures(folder: ExportSource) -> Pictures:
    """Subsets may share a picture and its bucket. One row then takes the tensors of all."""
    pictures: Pictures = {}
    has_mask_flag = folder.info.options.keys() & {"mask_dir", "mask_column"}
    for picture, row in _rows_with_pictures(folder):
        if (mask := row.partner_of(LOSS_MASK)) and mask.plane != "alpha" and not has_mask_flag:
            # It hides nothing, or the trainer reads its file itself.
            row.files = {key: path for key, path in row.files.items() if key[0] is not LOSS_MASK}
        rows = pictures.setdefault(picture, [])
        twin = next((other for other in rows if other.clip.size_hw == row.clip.size_hw), None)
        if twin:
            twin.files = row.files | twin.files
        else:
            rows.append(row)
    return pictures


def _check_one_caption_each(captions: Iterable[tuple[Path, str]], layout: NpzLayout) -> None:
    """A file is named after its picture's stem, so it would serve all that have this stem."""
    first: dict[Path, tuple[Path, str]] = {}
    for picture, caption in captions:
        other, its_caption = first.setdefault(picture.with_suffix(""), (picture, caption))
        if other != picture:
            raise UsageError(
                f"{picture}: has the stem of {other.name}, and sd-scripts would give both one "
                "cache. Rename one."
            )
        if layout.text and caption != its_caption:
            raise UsageError(
                f"{picture}: is listed with the captions {its_caption!r} and {caption!r}, and "
                "sd-scripts caches one for a picture. Copy the picture, or list it once."
            )


def _check_unchanged(entry: tuple[Path, list[Row]]) -> None:
    """The trainer never compares a picture with its cache."""
    picture, (row, *_) = entry
    assert row.origin
    if not picture.is_file() or hash_file(picture) != row.origin.sha256:
        raise UsageError(
            f"{picture}: has changed or moved since it was encoded. Run its job again, then export."
        )


def _trainer_flags(folder: ExportSource, layout: NpzLayout) -> Iterator[str]:
    """Yield those that follow from our flags, and which the user's config therefore lacks."""
    options, text = folder.info.options, folder.description["text"]
    given = [name for name in SD_SCRIPTS_BUCKETS if name in options]
    if given or not options["dataset_config"]:
        yield "--enable_bucket"
    yield from (f"--resolution {side}" for side in options.get("resolutions", ()))
    yield from (f"--{name} {options[name]}" for name in given)
    if options.get("no_upscale"):
        yield "--bucket_no_upscale"
    if not layout.text:
        return
    if text["max_tokens"] != layout.text.max_tokens:
        length = text["max_tokens"] - 2 * (folder.family == "sdxl")  # its start and end
        yield from (f"{flag} {length}" for flag in layout.text.length_flags)
    if text["encoded_with_mask"] and folder.family != "anima":
        yield "--apply_t5_attn_mask"
