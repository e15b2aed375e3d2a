"""`latentprep merge`: join the folders of independent jobs, without encoding."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from latentprep.core.console import printable
from latentprep.core.errors import RunError, UsageError
from latentprep.core.hashing import hash_file
from latentprep.store.folder import MANIFEST_FILE, MAX_LOST_SHARE, OutputFolder
from latentprep.store.index import DAMAGED_FOLDER, Wanted
from latentprep.store.rows import RelativePaths, Row, empty_caption_files, named_files, texts_of
from latentprep.store.scratch import DiskDict

logger = logging.getLogger(__name__)

# Each shard may use its own local copies. What they hold is compared by its identity.
_PLACES = {
    "data_root",
    "dataset_file",
    "dataset_config",
    "model_id",
    "vae",
    "text_encoder1",
    "text_encoder2",
}


def merge(roots: Sequence[Path], output_dir: Path, *, allow_shrink: bool) -> int:
    """Return the exit status."""
    infos = {root: OutputFolder.existing(root).info() for root in roots}
    _check_alike(infos)
    _check_shards(infos)
    for root, info in infos.items():
        _check_finished(root, info)
    # An empty shard has no empty caption.
    info = max(infos.values(), key=lambda info: bool(empty_caption_files(info)))
    with _open_destination(output_dir, roots) as folder:
        joined = _Joined(folder)
        folder.index.place(file for root in infos for file in joined.take(root))
        folder.memo.save()
        if not allow_shrink:
            _check_not_shrunk(folder, joined)
        rows, rejected = (
            (row for _, row in part.pairs()) for part in (joined.rows, joined.rejected)
        )
        folder.publish(rows, rejected, info | {"shard": None, "merged_folders": len(infos)})
        folder.ledger.add(folder.listed_sources())
    counts = f"{len(joined.rows)} samples in {output_dir / MANIFEST_FILE}"
    print(printable(f"{counts}, from {len(infos)} folders. {len(joined.rejected)} were rejected."))
    return int(not joined.rows)


class _Joined:
    """The rows of shards keep the order of their one list. Other folders follow each other."""

    def __init__(self, destination: OutputFolder) -> None:
        self._destination, self._relative = destination, RelativePaths(destination.root)
        self.rows: DiskDict[str, Row] = DiskDict()
        self.rejected: DiskDict[str, Row] = DiskDict()
        self._ids: DiskDict[str, None] = DiskDict()
        self._count = 0

    def take(self, root: Path) -> Iterator[Wanted]:
        """Take in a folder's rows, and yield the files that they need."""
        folder = OutputFolder(root)
        info = folder.info()
        for row in folder.rows():
            if row["id"] in self._ids:  # equal ids have equal content
                continue
            self._ids[row["id"]] = None
            yield from self._files(folder, (path for _, _, path in named_files(row)))
            for path, text in texts_of(row, info["fan_out"]).items():
                yield Wanted.with_text(path, text)
            if row["origin"]:
                row["origin"]["path"] = self._relative(root / row["origin"]["path"])
            self._keep(row, self.rows)
        for row in folder.rejected_rows():
            self._keep(row, self.rejected)
        yield from self._files(folder, (path for _, path in empty_caption_files(info)))
        self._destination.memo.update(folder.memo.pairs())  # so a later run there probes nothing

    def _keep(self, row: Row, rows: DiskDict[str, Row]) -> None:
        self._count += 1
        place = f"{row.pop('position', 0):012} {self._count:012}"
        rows[place] = row

    def _files(self, folder: OutputFolder, paths: Iterable[str]) -> Iterator[Wanted]:
        damaged = self._destination.root / DAMAGED_FOLDER
        has_been_repaired = damaged.exists()
        for path in paths:
            record, file = folder.index.at(path), folder.root / path
            # What a repair has set aside was a hard link to this very file.
            is_suspect = has_been_repaired and (damaged / path).exists()
            if not record or (is_suspect and hash_file(file) != record.sha256):
                raise RunError(
                    f"{file}: is missing or damaged. Run latentprep verify --repair on that "
                    "folder, then its job again."
                )
            yield Wanted.like(record, folder.root)


def _check_finished(root: Path, info: Row) -> None:
    folder = OutputFolder(root)
    for path in folder.altered_lists():
        raise UsageError(f"{path}: is not as a finished job wrote it. Run that job again first.")
    folder.require_all_rows()
    if not info["num_samples"] and any(folder.rejected_rows()):
        logger.warning("%s: all of its inputs were rejected. See its rejected.jsonl.", root)


def _check_not_shrunk(destination: OutputFolder, joined: _Joined) -> None:
    earlier = {row["source"] for row in destination.rows()}
    lost = earlier.intersection(row["source"] for _, row in joined.rejected.pairs())
    if len(lost) > MAX_LOST_SHARE * len(earlier):
        raise RunError(
            f"{destination.root}: {len(lost)} of its {len(earlier)} sources are now rejected, such "
            f"as {min(lost)}. The old manifest is kept. To go on, add --allow_shrink."
        )


def _open_destination(root: Path, inputs: Sequence[Path]) -> AbstractContextManager[OutputFolder]:
    info = OutputFolder(root).info()
    is_input = root.resolve() in (folder.resolve() for folder in inputs)
    has_run = "num_samples" in info or (root / MANIFEST_FILE).exists()
    if is_input or (has_run and "merged_folders" not in info):
        raise UsageError(f"{root}: has a manifest that would be replaced. Use a new --output_dir.")
    return OutputFolder.open(root)


def _check_alike(infos: dict[Path, Row]) -> None:
    first_root, first = next(iter(infos.items()))
    for root, info in infos.items():
        traits, expected = _traits(info), _traits(first)
        for name in traits | expected:
            if traits.get(name) != expected.get(name):
                raise UsageError(
                    f"{root} and {first_root} differ in {name}: {traits.get(name)} against "
                    f"{expected.get(name)}. Make them with the same model, list and flags."
                )


def _traits(info: Row) -> dict[str, Any]:
    """Return what folders must share. Shards are parts of one job, and must share all of it."""
    shard, options = info["shard"], info["options"]
    traits = {
        "their number of shards": shard and shard["count"],
        "their VAE": info["latents"] and info["latents"]["identity"],
        "their text encoder": info["text"] and info["text"]["identity"],
        "--fan_out": info["fan_out"],
        "--save_image_latents": options["save_image_latents"],
    }
    if shard:
        traits["their list of inputs"] = shard["inputs"]
        traits |= {f"--{name}": value for name, value in options.items() if name not in _PLACES}
    return traits


def _check_shards(infos: dict[Path, Row]) -> None:
    roots: dict[int, Path] = {}
    for root, info in infos.items():
        shard = info["shard"]
        if shard and (other := roots.setdefault(shard["index"], root)) != root:
            raise UsageError(f"{root} and {other} both hold shard {shard['index']}. Name one.")
    if shard and (absent := sorted(set(range(shard["count"])) - roots.keys())):
        listed = ", ".join(map(str, absent[:20])) + ", ..." * (len(absent) > 20)
        raise UsageError(
            f"Of {shard['count']} shards, these are not among the folders: {listed}. Run them, or "
            "name their folders."
        )
