"""Walk through a manifest, name what is bad, and set it aside."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from heapq import nsmallest
from itertools import islice
from pathlib import Path
from random import Random

from tqdm import tqdm

from latentprep.console import printable
from latentprep.errors import UsageError
from latentprep.store.files import in_threads
from latentprep.store.folder import MANIFEST_FILE, OutputFolder
from latentprep.store.index import INDEX_FOLDER, Wanted, is_our_path
from latentprep.store.rows import Row, empty_caption_files, named_files, texts_of
from latentprep.tools.verify.files import NamedFile, problem_of
from latentprep.tools.verify.reencode import reencode

logger = logging.getLogger(__name__)

_DAMAGED_FOLDER = f"{INDEX_FOLDER}/damaged"
_FILES_AT_ONCE = 256


def verify(root: Path, *, repair: bool, num_reencoded: int, device: str) -> int:
    """Return the exit status."""
    folder = OutputFolder.existing(root)
    if num_reencoded and not folder.info().get("latents"):
        raise UsageError(f"{root}: holds no latents to encode again. Remove --reencode.")
    with OutputFolder.open(root) if repair else nullcontext(folder) as folder:
        findings = _Findings(folder)
        findings.check_files()
        if num_reencoded:
            rng = Random()
            sound = (row for row in folder.rows() if findings.is_sound(row))
            rows = nsmallest(num_reencoded, sound, key=lambda _: rng.random())
            findings.add(reencode(folder, rows, device) if rows else ())
        return findings.conclude(repair)


class _Findings:
    def __init__(self, folder: OutputFolder) -> None:
        self._folder, self._info = folder, folder.info()
        self._bad: set[str] = set()
        self._edited: set[str] = set()  # ids of the rows that are not as they were written
        self._num_rows = self._num_files = 0

    def check_files(self) -> None:
        files = self._named_files()
        check = partial(problem_of, root=self._folder.root, info=self._info)
        while some := list(islice(files, _FILES_AT_ONCE)):
            self._num_files += len(some)
            results = zip(some, in_threads(check, some), strict=True)
            self.add((file.path, problem) for file, problem in results if problem)

    def add(self, problems: Iterable[tuple[str, str]]) -> None:
        for path, problem in problems:
            self._bad.add(path)
            _say(f"{self._folder.root / path}: {problem}.")

    def is_sound(self, row: Row) -> bool:
        is_usable = row["video_latent"] and row["video_latent"] not in self._bad
        return bool(is_usable) and row["id"] not in self._edited

    def conclude(self, repair: bool) -> int:
        manifest, expected = self._folder.root / MANIFEST_FILE, self._info.get("num_samples")
        if is_miscounted := expected != self._num_rows:
            _say(f"{manifest}: has {self._num_rows} rows, and {expected} were written.")
        if withdrawn := self._info.get("num_withdrawn"):
            logger.warning("%d rows are unlisted until the job runs again.", withdrawn)
        _say(f"Checked {self._num_rows} rows and {self._num_files} files: {len(self._bad)} bad.")
        if self._bad and repair:
            self._set_aside()
        elif self._bad:
            _say("Add --repair to set them aside, and then run the job again to redo them.")
        if self._edited or is_miscounted:
            _say(f"Run the job again to restore {manifest}. That needs no encoding.")
        return int(bool(self._bad or self._edited or is_miscounted))

    def _named_files(self) -> Iterator[NamedFile]:
        index, fan_out = self._folder.index, self._folder.is_fanned_out()
        total = self._info.get("num_samples")
        for row in tqdm(self._folder.rows(), total=total, unit="", leave=False, disable=None):
            self._num_rows += 1
            kinds = {path: kind for kind, _, path in named_files(row)}
            texts = texts_of(row, fan_out)
            is_own = all(is_our_path(p) and Path(p).stem == row["id"] for p in (*kinds, *texts))
            is_own = is_own and all(
                index.key_of(path) in (None, Wanted.with_text(path, text).key)
                for path, text in texts.items()
            )
            if not is_own:
                self._edited.add(row["id"])
                _say(f"{self._folder.root / MANIFEST_FILE}: the row {row['id']} has been edited.")
                continue
            for path in (*kinds, *texts):
                yield NamedFile(path, kinds.get(path, "text"), row, index.at(path))
        for kind, path in empty_caption_files(self._info):
            if is_our_path(path):
                yield NamedFile(path, kind, None, index.at(path))

    def _set_aside(self) -> None:
        root, index = self._folder.root, self._folder.index
        # By key, since the damage is also in every hard link to the file.
        index.forget(
            [key for p in self._bad if not p.endswith(".txt") and (key := index.key_of(p))]
        )
        count = self._folder.withdraw_broken_rows()
        for path in self._bad:
            if (root / path).exists():
                (root / _DAMAGED_FOLDER / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).replace(root / _DAMAGED_FOLDER / path)
        _say(
            f"Moved them to {root / _DAMAGED_FOLDER}, and unlisted {count} rows. Run the job "
            "again to redo just those files."
        )


def _say(line: str) -> None:
    tqdm.write(printable(line))
