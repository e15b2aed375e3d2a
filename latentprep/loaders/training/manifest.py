"""data.jsonl by row number, without holding or even parsing its rows."""

import json
import re
import weakref
import zlib
from array import array
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from latentprep.core.errors import RunError
from latentprep.core.systems import open_snapshot
from latentprep.loaders.training.corpus import Traits
from latentprep.store.rows import check_names

_SHAPE = re.compile(rb'"metadata": \{"num_frames": (\d+), "height": (\d+), "width": (\d+)[,}]')


class Manifest:
    """It keeps the rows that it opened, so a run that replaces them does not disturb training."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.datasets: set[str | None] = set()
        self.checksums = array("I")
        self._offsets, self._lengths, self._line_numbers = array("q"), array("I"), array("I")
        self._file = open_snapshot(path)
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets)

    def scan(self, dataset: str | None) -> Iterator[Traits]:
        """Number the rows of a dataset, or all rows, and yield their traits. Call it once."""
        offset = 0
        with open(self._file.fileno(), "rb", buffering=1 << 20, closefd=False) as lines:
            for number, line in enumerate(lines, 1):
                offset += len(line)
                if line.isspace():
                    continue
                try:
                    name, traits = _skim(line) or _parse(line)
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    raise self._unusable(number, error) from error
                self.datasets.add(name)
                if dataset in (None, name):
                    self._offsets.append(offset - len(line))
                    self._lengths.append(len(line))
                    self._line_numbers.append(number)
                    self.checksums.append(zlib.crc32(line))
                    yield traits

    def row(self, index: int) -> dict[str, Any]:
        self._file.seek(self._offsets[index])
        line = self._file.read(self._lengths[index])
        if zlib.crc32(line) != self.checksums[index]:
            raise RunError(f"{self.path}: was edited while in use. Open a new TrainingLoader.")
        try:
            check_names(row := dict(json.loads(line)))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._unusable(self._line_numbers[index], error) from error
        return row

    def _unusable(self, number: int, error: Exception) -> RunError:
        return RunError(
            f"{self.path}: line {number} cannot be used ({type(error).__name__}: {error}). "
            "Correct it, or delete it and run prepare_dataset.py again."
        )


def _parse(line: bytes) -> tuple[str | None, Traits]:
    row = json.loads(line)
    if not row["video_latent"]:
        raise ValueError("it names no latent")
    shape = (int(row["metadata"][side]) for side in ("num_frames", "height", "width"))
    return row.get("dataset"), Traits.of(shape, row.get("training") or {})


def _skim(line: bytes) -> tuple[str | None, Traits] | None:
    """Cut three fields out of a row as we write it, or return None for a row in another form.

    No caption can imitate a key, because the quotes inside a JSON string are escaped.
    """
    try:
        start = line.index(b'"dataset": ') + len(b'"dataset": ')
        name = line[start : line.index(b', "prompt": ', start)]
        shape = _SHAPE.match(line, line.index(b'"metadata": ', line.index(b'"video_latent": "')))
        if not shape or not line.endswith(b"}\n"):
            return None
        start = line.index(b'"training": ', shape.end()) + len(b'"training": ')
        return _decode(name, shape.groups(), line[start : line.index(b', "origin": ', start)])
    except ValueError:
        return None


@lru_cache(maxsize=4096)
def _decode(name: bytes, shape: tuple[bytes, ...], training: bytes) -> tuple[str | None, Traits]:
    dataset, settings = json.loads((b"[%b,%b]" % (name, training)).decode())
    return dataset, Traits.of(map(int, shape), settings or {})
