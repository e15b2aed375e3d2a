"""--regenerate_cache forgets once, so that the same command resumes it after a stop."""

from latentprep.core.hashing import digest
from latentprep.prepare.options import Options
from latentprep.store.files import write_atomically
from latentprep.store.index import INDEX_FOLDER


class Regeneration:
    def __init__(self, options: Options) -> None:
        self._marker = options.output_dir / INDEX_FOLDER / "regenerating"
        self._command = digest(options.recorded(), options.text_only).encode()

    def is_under_way(self) -> bool:
        return self._marker.exists() and self._marker.read_bytes() == self._command

    def begin(self) -> None:
        write_atomically(self._marker, [self._command])

    def end(self) -> None:
        self._marker.unlink(missing_ok=True)
