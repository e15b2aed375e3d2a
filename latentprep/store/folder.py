"""An output folder: who may write to it, and how its manifest is replaced."""

import filecmp
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from latentprep.core.errors import RunError, UsageError
from latentprep.core.hashing import digest, hash_file
from latentprep.core.marker import (
    EMPTY_CAPTION_LINE,
    GENERATOR,
    INDEX_FILE,
    INFO_FILE,
    is_output_folder,
)
from latentprep.core.version import __version__
from latentprep.store.files import (
    json_lines,
    partial_of,
    read_json_lines,
    stage,
    staged,
    stays_inside,
    sync_folder,
    write_atomically,
)
from latentprep.store.index import INDEX_FOLDER, Index
from latentprep.store.ledger import CachedSource, Ledger, main_file
from latentprep.store.lock import locked
from latentprep.store.memo import Memo
from latentprep.store.rows import Row, check_names, empty_caption_files, listed_path, named_files

FORMAT_VERSION = 1
MANIFEST_FILE = "data.jsonl"
REJECTED_FILE = "rejected.jsonl"
MAX_LOST_SHARE = 0.05  # of a manifest's sources, past which its successor looks like an accident

_MEMO_FILE = f"{INDEX_FOLDER}/memo.jsonl"
_REWRITE_INFO = "Delete it and run its job again, which encodes nothing twice."
_CAPTION_LIST, _PATH_LIST = "prompts.txt", "videos.txt"
_LISTINGS = (_CAPTION_LIST, _PATH_LIST, MANIFEST_FILE)
_CHECKSUMMED = (MANIFEST_FILE, REJECTED_FILE, _CAPTION_LIST, _PATH_LIST)
_TOP_FILES = (*_CHECKSUMMED, INFO_FILE)


class OutputFolder:
    """To write, use `open`, which holds the folder's lock. The constructor only reads."""

    def __init__(self, root: Path) -> None:
        _check_is_ours(root)
        self.root = root
        self.ledger = Ledger(root / INDEX_FOLDER / "sources.jsonl")

    @classmethod
    def existing(cls, root: Path) -> "OutputFolder":
        """Open for reading a folder that a run has finished at least once."""
        if not is_output_folder(root):
            raise UsageError(
                f"{root}: has no {INFO_FILE} of latentprep. Give the --output_dir of a run."
            )
        folder = cls(root)
        if not (root / MANIFEST_FILE).exists():
            raise UsageError(f"{root}: has no {MANIFEST_FILE} yet. Let its run finish first.")
        folder.require_info()
        return folder

    @cached_property
    def index(self) -> Index:
        return Index(self.root)

    @cached_property
    def memo(self) -> Memo:
        return Memo(self.root / _MEMO_FILE)

    @classmethod
    @contextmanager
    def open(cls, root: Path) -> Iterator["OutputFolder"]:
        _check_is_ours(root)
        with locked(root, root / INDEX_FOLDER / "lock", "--output_dir"):
            folder = cls(root)
            if not (root / INFO_FILE).exists():  # marks an unfinished folder as ours
                write_atomically(root / INFO_FILE, _info_bytes({}))
            for name in _TOP_FILES:
                partial_of(root / name).unlink(missing_ok=True)  # of a job that was killed
            folder.index.collect_staged()
            if not folder.ledger.exists():  # in a folder of an earlier release
                folder.ledger.replace(folder.listed_sources())
            yield folder

    def rows(self) -> Iterator[Row]:
        for number, row in enumerate(read_json_lines(self.root / MANIFEST_FILE), 1):
            try:
                if lacking := {"id", "source", "prompt", "origin"} - row.keys():
                    raise ValueError(f"it has no {min(lacking)}")
                check_names(row)
            except (ValueError, TypeError, AttributeError) as error:
                raise RunError(
                    f"{self.root / MANIFEST_FILE}: has a row that latentprep did not write (row "
                    f"{number}: {error}). Move the file away, and the next run rebuilds it "
                    "without encoding again."
                ) from error
            yield row

    def listed_sources(self) -> Iterator[CachedSource]:
        return (CachedSource.of(row, self.index.key_of(main_file(row))) for row in self.rows())

    def has_pixels(self) -> bool:
        """Whether its rows are of clips, and not of text alone."""
        return any(row["origin"] for row in islice(self.rows(), 1))

    def rejected_rows(self) -> Iterator[Row]:
        return read_json_lines(self.root / REJECTED_FILE)

    def info(self) -> dict[str, Any]:
        file = self.root / INFO_FILE
        info = dict(json.loads(file.read_bytes())) if file.exists() else {}
        for _, path in empty_caption_files(info):
            if not stays_inside(path):
                raise RunError(f"{file}: names {path!r}, outside its folder. {_REWRITE_INFO}")
        return info

    def require_info(self) -> None:
        if "model" not in self.info():
            raise UsageError(
                f"{self.root}: has lost its {INFO_FILE}. Run its job again, which restores that "
                "without encoding."
            )

    def require_all_rows(self) -> None:
        if count := self.info().get("num_withdrawn"):
            raise UsageError(
                f"{self.root}: {count} of its rows wait to be redone, and would be left out. Run "
                "its job again first."
            )

    def is_fanned_out(self) -> bool:
        return bool(self.info().get("fan_out"))

    def altered_lists(self) -> list[Path]:
        """Return the lists that were edited, or that a kill left behind dataset_info.json."""
        checksums, paths = self.info().get("checksums", {}), (self.root / n for n in _CHECKSUMMED)
        return [p for p in paths if not p.exists() or hash_file(p) != checksums.get(p.name)]

    def identify(self) -> str:
        """Identify all that it holds. `open` has taken lost and cut files out of the index."""
        paths = (self.root / name for name in (*_TOP_FILES, INDEX_FILE, _MEMO_FILE))
        return digest([path.exists() and hash_file(path) for path in paths])

    def withdraw_broken_rows(self) -> int:
        """Unlist the rows whose files are lost or about to be replaced, and count them."""

        def is_whole(row: Row) -> bool:
            return all(self.index.key_of(path) for _, _, path in named_files(row))

        count = sum(not is_whole(row) for row in self.rows())
        if count:
            info = self.info()
            info["num_withdrawn"] = info.get("num_withdrawn", 0) + count
            self.publish(filter(is_whole, self.rows()), self.rejected_rows(), info)
        return count

    def publish(self, rows: Iterable[Row], rejected: Iterable[Row], info: dict[str, Any]) -> None:
        """Replace the manifest. The files that its rows name must be on the disk."""
        num_samples = self._stage_listings(rows, info.get("fan_out", False))
        stage(self.root / REJECTED_FILE, json_lines(rejected))
        checksums = {name: hash_file(partial_of(self.root / name)) for name in _CHECKSUMMED}
        info = info | {"num_samples": num_samples, "checksums": checksums}
        stage(self.root / INFO_FILE, _info_bytes(info))
        old_info = self.info()
        if "model" not in old_info or _identities(old_info) - _identities(info):
            # For an instant there is no manifest, rather than old rows under a new scaling.
            for name in (MANIFEST_FILE, _PATH_LIST):
                (self.root / name).unlink(missing_ok=True)
        self._replace((REJECTED_FILE, INFO_FILE, *_LISTINGS))

    def _stage_listings(self, rows: Iterable[Row], fan_out: bool) -> int:
        count = 0
        with ExitStack() as stack:
            files = [stack.enter_context(staged(self.root / name)) for name in _LISTINGS]
            for row in rows:
                caption = " ".join(row["prompt"].splitlines()) or EMPTY_CAPTION_LINE
                for file, line in zip(
                    files, (caption, listed_path(row, fan_out), json.dumps(row)), strict=True
                ):
                    file.write(f"{line}\n".encode())
                count += 1
        return count

    def _replace(self, names: Sequence[str]) -> None:
        """Rename the staged files that differ from the present ones, in order."""
        changed = []
        for name in names:
            path = self.root / name
            filecmp.clear_cache()
            is_same = path.exists() and filecmp.cmp(path, partial_of(path), shallow=False)
            # The two lists pair by position, so a new one must never lie beside an old one.
            if is_same and not (name == _PATH_LIST and _CAPTION_LIST in changed):
                partial_of(path).unlink()
            else:
                changed.append(name)
        if _CAPTION_LIST in changed:
            (self.root / _PATH_LIST).unlink(missing_ok=True)
        for name in changed:
            partial_of(self.root / name).replace(self.root / name)
        sync_folder(self.root)


def _check_is_ours(root: Path) -> None:
    if not is_output_folder(root):
        for name in _TOP_FILES:
            if (root / name).exists():
                raise UsageError(
                    f"{root / name}: was not written by latentprep, and would be replaced. "
                    "Use a new --output_dir."
                )
        return
    if not (root / INFO_FILE).exists():
        return
    try:
        version = int(json.loads((root / INFO_FILE).read_bytes())["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{root / INFO_FILE}: is damaged. {_REWRITE_INFO}") from error
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{root}: has format version {version}, and this latentprep knows {FORMAT_VERSION}. "
            "Upgrade latentprep."
        )


def _identities(info: dict[str, Any]) -> set[str]:
    return {info[name]["identity"] for name in ("latents", "text") if info.get(name)}


def _info_bytes(info: dict[str, Any]) -> Iterable[bytes]:
    header = {"generator": GENERATOR, "version": __version__, "format_version": FORMAT_VERSION}
    return [json.dumps(header | info, indent=2).encode(), b"\n"]
