"""Media files in a folder, with their captions in files beside them."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from latentprep.core.errors import Reason, Rejected, UsageError
from latentprep.sources.files import why_unreadable
from latentprep.sources.item import Item
from latentprep.sources.names import Names, fold
from latentprep.sources.text import BadCaptionFile, TextReader

logger = logging.getLogger(__name__)

_CAPTION_SUFFIXES = (".txt", ".caption")
_MEDIA_NAME = re.compile(
    r".*\.(3g[p2]|a?png|asf|avif?|bmp|dv|f[4l]v|gif|hei[cf]|jfif|jp[2g]|jpeg|jxl|m2?ts|m[24]v|mkv"
    r"|mov|mp4|mpe?g|mxf|nut|ogv|qt|tiff?|ts|vob|web[mp]|wmv|y4m"
    r"|dpx|exr|h26[45]|hevc|ivf|p[gp]m|rm(vb)?|tga"
    r"|arw|cr[23]|dng|nef|orf|pef|raf|rw2)",  # a camera's raw files, so that they are reported
    re.IGNORECASE | re.DOTALL,
)
_NEVER_MEDIA_SUFFIXES = (*_CAPTION_SUFFIXES, ".m4a", ".mka", ".part", ".crdownload", ".lrv", ".thm")
_MEDIA_MAGIC = re.compile(
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....(AVI |WEBP)|\xff\xd8\xff|\x89PNG|GIF8|FLV\x01", re.DOTALL
)


@dataclass(frozen=True)
class Folder:
    """One folder's visible files."""

    path: Path
    prefix: str  # goes before a file's name in its `source`
    names: list[str]  # sorted
    subfolders: list[str]
    problems: dict[str, Rejected]  # of those names that are links which cannot be followed

    @classmethod
    def open(cls, path: Path, listed_as: str) -> "Folder":
        is_folder, problems = {}, {}
        for entry in _visible_entries(path):
            try:
                is_folder[entry.name] = entry.is_dir()
            except OSError as error:
                is_folder[entry.name] = False
                problems[entry.name] = Rejected(why_unreadable(error))
        names = sorted(is_folder, key=lambda name: (fold(name), name))
        return cls(
            path=path,
            prefix=listed_as and listed_as.rstrip("/\\") + "/",
            names=[name for name in names if not is_folder[name]],
            subfolders=[name for name in names if is_folder[name]],
            problems=problems,
        )

    def may_be_media(self, name: str) -> bool:
        """Whether a file is worth probing. A broken clip counts, so that it is reported."""
        if _MEDIA_NAME.fullmatch(name):
            return True
        if name.lower().endswith(_NEVER_MEDIA_SUFFIXES):
            return False
        # A link that cannot be followed may stand for a whole folder, so it is reported too.
        return name in self.problems or _starts_like_media(self.path / name)

    @cached_property
    def index(self) -> Names:
        return Names(self.names, self.may_be_media)

    def sidecar(self, media_name: str, suffixes: Sequence[str]) -> Path | None:
        name = self.index.sidecar(media_name, suffixes)
        return self.path / name if name else None

    def item(self, name: str, caption: str) -> Item:
        problem = self.problems.get(name)
        item = Item(source=self.prefix + name, folder=self.path, name=name, problem=problem)
        return item.with_caption(caption)

    def captioned_item(self, name: str, caption_file: Path, reader: TextReader) -> Item:
        try:
            return self.item(name, reader.read_caption(caption_file))
        except BadCaptionFile as error:
            return self.item(name, "").with_bad_caption_file(error)

    def uncaptioned_item(self, name: str, fix: str) -> Item:
        problem = Rejected(
            f"has no caption, so its trainer leaves it out. {fix}", Reason.NO_CAPTION
        )
        return replace(self.item(name, ""), problem=self.problems.get(name, problem))


def _visible_entries(path: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        raise UsageError(
            f"{path}: cannot be listed ({error.strerror}). Check its path and permissions."
        ) from error


def read_folders(
    folders: Sequence[Folder], reader: TextReader, samples_among: Callable[[list[Item]], list[Item]]
) -> list[Item]:
    items, bare = [], set()
    for folder in folders:
        for name in filter(folder.may_be_media, folder.names):
            if caption_file := folder.sidecar(name, _CAPTION_SUFFIXES):
                items.append(folder.captioned_item(name, caption_file, reader))
            else:
                items.append(folder.item(name, ""))
                bare.add(items[-1].source)
    items = samples_among(items)
    if uncaptioned := [item.source for item in items if item.source in bare and not item.problem]:
        logger.warning(
            "%d of %d files have no caption file and get an empty caption, such as %s. "
            "Put a .txt file of the same name beside each, or name a table with --dataset_file.",
            *(len(uncaptioned), len(items), uncaptioned[0]),
        )
    return items


def _starts_like_media(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(_MEDIA_MAGIC.match(file.read(12)))
    except OSError:
        return True  # the probe meets the same error and reports it
