"""A folder of masks, control media or references, which pair with samples by their stems."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from latentprep.core.errors import Reason, Rejected
from latentprep.core.url import InputPath
from latentprep.sources.folders import Folder
from latentprep.sources.item import Item, Role
from latentprep.sources.names import distance, fold, stem_of
from latentprep.sources.tree import scan

MASK_ENDING = "-masklabel"  # of the stems of OneTrainer's masks

_NUMBERED = re.compile(r"(.+)_([0-9]{1,4})", re.DOTALL)


class _Entry(NamedTuple):
    stem: str  # with its subfolders, and without its number
    number: int | None
    file: Item
    is_folder: bool = False  # of frames


class _Claim(NamedTuple):
    """A sample's claim to a file. The least is the strongest."""

    num_dropped_folders: int
    spelling: int
    is_numbered: bool
    stem: str

    def beats(self, other: "_Claim") -> bool:
        """x.mp4 beats sub/x.mp4 to x.png, but nothing decides between cats/x and dogs/big/x."""
        is_above = other.stem.startswith(self.stem[: self.stem.rfind("/") + 1])
        return is_above and self[:-1] < other[:-1]


class PartnerFolder:
    def __init__(self, path: InputPath, listed_as: str, role: Role) -> None:
        self.path, self.role = path, role
        self._entries: defaultdict[str, list[_Entry]] = defaultdict(list)  # by folded stem
        self._files: list[str] = []
        self._taken: set[str] = set()
        top = Folder.open(path, listed_as)
        for folder in scan(top):
            inside = folder.prefix.removeprefix(top.prefix)
            names = list(filter(folder.may_be_media, folder.names))
            for name in names:
                self._add(inside + stem_of(name), folder.item(name, ""), is_folder=False)
                self._files.append(folder.prefix + name)
            if inside and names:
                parent, name = folder.path.parent, folder.path.name
                frames = Item(source=folder.prefix[:-1], folder=parent, name=name)
                self._add(inside[:-1], frames, is_folder=True)

    def pair(self, sources: Iterable[str]) -> dict[str, list[Item] | Rejected]:
        """Return each source's files, which may be none, or why they are in doubt."""
        stems = {source: _stem_with_folders(source) for source in sources}
        folders = {posixpath.dirname(stem) for stem in stems.values()}
        mirrored = {fold(ending) for folder in folders for ending in _endings(folder)}
        found = {stem: self._closest(stem, mirrored) for stem in stems.values()}
        claims = defaultdict(list)
        for pairs in found.values():
            for entry, claim in pairs:
                claims[entry.file.source].append(claim)
        self._taken.update(claims)
        owners = {file: _owner(rivals) for file, rivals in claims.items()}
        return {source: self._settle(found[stem], owners) for source, stem in stems.items()}

    def unpaired(self) -> list[str]:
        taken = self._taken
        return [f for f in self._files if f not in taken and posixpath.dirname(f) not in taken]

    def _add(self, stem: str, file: Item, *, is_folder: bool) -> None:
        if self.role == "mask":
            stem = stem.removesuffix(MASK_ENDING)
        self._entries[fold(stem)].append(_Entry(stem, None, file, is_folder))
        if self.role == "reference" and (parts := _NUMBERED.fullmatch(stem)):
            self._entries[fold(parts[1])].append(_Entry(parts[1], int(parts[2]), file, is_folder))

    def _closest(self, stem: str, mirrored: set[str]) -> list[tuple[_Entry, _Claim]]:
        """A subfolder that mirrors one of the samples' holds partners, and not frames."""
        for num_dropped, ending in enumerate(_endings(stem)):
            entries = [
                entry
                for entry in self._entries.get(fold(ending), ())
                if not (entry.is_folder and fold(ending) in mirrored)
            ]
            if entries:
                least = min(distance(entry.stem, ending) for entry in entries)
                return [
                    (entry, _Claim(num_dropped, least, entry.number is not None, stem))
                    for entry in entries
                    if distance(entry.stem, ending) == least
                ]
        return []

    def _settle(
        self, found: list[tuple[_Entry, _Claim]], owners: dict[str, _Claim | None]
    ) -> list[Item] | Rejected:
        own = [entry for entry, claim in found if owners[entry.file.source] == claim]
        numbers = sorted(entry.number for entry in own if entry.number is not None)
        for entry, _ in found:
            # In a numbered series, a file that went to another sample may be this one's too.
            if owners[entry.file.source] is None or (numbers and entry not in own):
                return self._in_doubt(
                    f"{entry.file.source} fits another sample too. Give the samples different "
                    "stems, or mirror their subfolders."
                )
        names = ", ".join(entry.file.source for entry in own)
        if len(own) > max(len(set(numbers)), 1):
            return self._in_doubt(f"{names} all fit. Remove or rename the wrong ones.")
        if numbers and (numbers[0] > 1 or numbers[-1] - numbers[0] >= len(numbers)):
            return self._in_doubt(f"a number is missing among {names}. Count them from 0 or 1.")
        return [entry.file for entry in sorted(own, key=lambda entry: entry.number or 0)]

    def _in_doubt(self, why: str) -> Rejected:
        return Rejected(f"its {self.role} is in doubt: {why}", Reason.AMBIGUOUS)


def _owner(claims: list[_Claim]) -> _Claim | None:
    best, *others = sorted(claims)
    return best if all(map(best.beats, others)) else None


def _stem_with_folders(source: str) -> str:
    folder, name = posixpath.split(posixpath.normpath(source.strip('"').replace("\\", "/")))
    return posixpath.join(folder, stem_of(name))


def _endings(path: str) -> Iterator[str]:
    """a/b/c gives a/b/c, b/c and c."""
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))
