"""What the last run made, and from what, so that a run with nothing to change need not plan."""

import hashlib
import json
import sys
from dataclasses import asdict
from pathlib import Path

from latentprep.core.hashing import digest, hash_file
from latentprep.core.marker import INDEX_FILE, INFO_FILE
from latentprep.core.version import __version__
from latentprep.prepare.messages.summary import Outcome
from latentprep.prepare.probe_cache import identify_sources
from latentprep.prepare.setup import Setup
from latentprep.store.files import write_atomically
from latentprep.store.index import INDEX_FOLDER
from latentprep.store.naming import RelativePaths
from latentprep.store.reader import LISTS, MEMO_FILE


def identify_code(package: Path) -> str:
    """A clone's code changes without a new version, and Python's own may change a plan too."""
    modules = [hash_file(path) for path in sorted(package.rglob("*.py")) if path.is_file()]
    return digest(__version__, sys.version, modules)


PACKAGE = Path(__file__).parents[1]
CODE = identify_code(PACKAGE)  # now, before a `git pull` in mid-run


class Receipt:
    """It holds only while the job, the sources and the folder are all as they were.

    It saves planning and nothing else: without it, a run comes to the same result.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self._file = setup, setup.folder.root / INDEX_FOLDER / "receipt"
        relative = RelativePaths(setup.folder.root)
        hasher = hashlib.sha256(ascii((CODE, setup.settings())).encode())
        for item in setup.planner.listing.items:
            hasher.update(ascii((item, item.problem or item.location.address(relative))).encode())
        self._job = hasher.hexdigest()

    def outcome(self) -> Outcome | None:
        """Return what a run would come to, if it would change nothing."""
        self._setup.folder.memo.save()  # what is new about the model's files
        lines = self._file.read_text("latin-1").splitlines() if self._file.exists() else []
        if len(lines) != 3:
            return None
        outcome, seal, sources = lines
        if seal != self._seal(outcome) or sources != identify_sources(self._setup.locations()):
            return None
        return Outcome(**json.loads(outcome))

    def withdraw(self) -> None:
        self._file.unlink(missing_ok=True)

    def issue(self, outcome: Outcome, sources: str) -> None:
        """Call this last, when the folder is as the next run will find it."""
        text = json.dumps(asdict(outcome.repeated()))
        write_atomically(self._file, [f"{text}\n{self._seal(text)}\n{sources}\n".encode()])

    def _seal(self, outcome: str) -> str:
        """Opening the folder has taken lost and cut files out of its index."""
        root = self._setup.folder.root
        paths = (root / name for name in (*LISTS, INFO_FILE, INDEX_FILE, MEMO_FILE))
        return digest(self._job, [path.exists() and hash_file(path) for path in paths], outcome)
