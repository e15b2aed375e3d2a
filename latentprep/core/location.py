"""The address of an input."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from latentprep.core.hashing import Stamp, stamp_of


@dataclass(frozen=True, slots=True)
class Location:
    """A local file, or a folder of frames. Nothing else opens or stamps a source."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def stamp(self) -> Stamp:
        return stamp_of(self.path)
