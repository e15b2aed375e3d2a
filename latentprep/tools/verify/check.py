"""Walk through a manifest, name what is bad, and set it aside."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from heapq import nsmallest
from pathlib import Path
from random import Random

from tqdm import tqdm

from latentprep.core.console import printable
from latentprep.core.errors import RunError, UsageError
from latentprep.core.marker import INDEX_FILE
from latentprep.store.files import in_lists, in_threads
from latentprep.store.folder import MANIFEST_FILE, OutputFolder
from latentprep.store.index import DAMAGED_FOLDER, is_our_path
from latentprep.store.rows import Row, empty_caption_files, named_files, texts_of
from latentprep.tools.verify.files import NamedFile, problem_of
from latentprep.tools.verify.reencode import reencode

_MEND_A_JOB = "Run the job again. It redoes just what is bad."
_MEND_A_MERGE = "Repair and rerun the jobs that this was merged from, then merge again."


def verify(root: Path, *, repair: bool, num_reencoded: int, device: str) -> int:
    """Return the exit status."""
    folder = OutputFolder.existing(root)
    if folder.info()["num_samples"] and not (root / INDEX_FILE).exists():
        raise RunError(f"{root / INDEX_FILE}: is missing, and with it every checksum. Restore it.")
    if num_reencoded and not folder.info().get("latents"):
        raise UsageError(f"{root}: holds no latents to encode again. Remove --reencode.")
    with OutputFolder.open(root) if repair else nullcontext(folder) as folder:
        findings = _Findings(folder)
        findings.check_files()
        if num_reencoded:
            rng = Random()
            rows = nsmallest(num_reencoded, findings.sound_rows(), key=lambda _: rng.random())
            findings.add(reencode(folder, rows, device) if rows else ())
        return findings.conclude(repair)


class _Findings:
    def __init__(self, folder: OutputFolder) -> None:
        self._folder, self._info = folder, folder.info()
        self._altered_lists = folder.altered_lists()
        self._bad: set[str] = set()
        self._num_rows = self._num_files = 0

    def check_files(self) -> None:
        for path in self._altered_lists:
            _say(f"{path}: is not as it was written.")
        check = partial(problem_of, root=self._folder.root, info=self._info)
        for some in in_lists(self._named_files()):
            self._num_files += len(some)
            results = zip(some, in_threads(check, some), strict=True)
            self.add((file.path, problem) for file, problem in results if problem)

    def add(self, problems: Iterable[tuple[str, str]]) -> None:
        for path, problem in problems:
            self._bad.add(path)
            _say(f"{self._folder.root / path}: {problem}.")

    def sound_rows(self) -> Iterator[Row]:
        return (row for row in self._rows() if row["video_latent"] not in self._bad)

    def conclude(self, repair: bool) -> int:
        num_bad = len(self._bad) + len(self._altered_lists)
        _say(f"Checked {self._num_rows} rows and {self._num_files} files: {num_bad} bad.")
        if withdrawn := self._info.get("num_withdrawn"):
            _say(f"{withdrawn} rows were unlisted earlier, and wait to be redone.")
        if self._bad and not repair:
            _say("Add --repair to set them aside.")
        elif num_bad or withdrawn:
            if self._bad:
                self._set_aside()
            _say(_MEND_A_MERGE if "merged_folders" in self._info else _MEND_A_JOB)
        return int(bool(num_bad or withdrawn))

    def _rows(self) -> Iterable[Row]:
        """An altered manifest says nothing about which file should hold what."""
        is_altered = self._folder.root / MANIFEST_FILE in self._altered_lists
        return () if is_altered else self._folder.rows()

    def _named_files(self) -> Iterator[NamedFile]:
        fan_out, total = self._folder.is_fanned_out(), self._info.get("num_samples")
        for row in tqdm(self._rows(), total=total, unit="", leave=False, disable=None):
            self._num_rows += 1
            yield from (self._file(path, kind, row) for kind, _, path in named_files(row))
            yield from (self._file(path, "text", row) for path in texts_of(row, fan_out))
        yield from (self._file(path, kind, None) for kind, path in empty_caption_files(self._info))

    def _file(self, path: str, kind: str, row: Row | None) -> NamedFile:
        if not is_our_path(path):  # so that --repair moves nothing from outside
            raise RunError(f"{self._folder.root}: names {path!r}, which is not ours. {_MEND_A_JOB}")
        return NamedFile(path, kind, row, self._folder.index.at(path))

    def _set_aside(self) -> None:
        root, index = self._folder.root, self._folder.index
        # By key, since the damage is also in every hard link to the file.
        index.forget(
            [key for p in self._bad if not p.endswith(".txt") and (key := index.key_of(p))]
        )
        count = self._folder.withdraw_broken_rows()
        for path in self._bad:
            if (root / path).exists():
                (root / DAMAGED_FOLDER / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).replace(root / DAMAGED_FOLDER / path)
        _say(f"Moved them to {root / DAMAGED_FOLDER}, and unlisted {count} rows.")


def _say(line: str) -> None:
    tqdm.write(printable(line))
