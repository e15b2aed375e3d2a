from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.shards import STILLS


@pytest.fixture
def stills(prepare):
    return lambda root, *flags, **more: prepare(root, *flags, tensors=False, buckets=STILLS, **more)


@pytest.fixture
def reads(monkeypatch):
    """Notes the place and the length of each read of a shard, below all of our code."""
    noted, open_path = defaultdict(list), Path.open

    class Noting:
        def __init__(self, path, file):
            self._path, self._file, self.seek = path, file, file.seek

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()

        def read(self, size=-1):
            start, data = self._file.tell(), self._file.read(size)
            noted[self._path.name].append((start, len(data)))
            return data

    def opening(path, *arguments, **options):
        file = open_path(path, *arguments, **options)
        return Noting(path, file) if path.suffix in (".tar", ".parquet") else file

    monkeypatch.setattr(Path, "open", opening)
    return noted
