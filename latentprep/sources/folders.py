"""Media files in a folder tree, with their captions in files beside them."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from latentprep.errors import Reason, Rejected, UsageError
from latentprep.marker import is_output_folder
from latentprep.sources.item import MAX_CAPTION_CHARACTERS, MAX_NESTING, Item
from latentprep.sources.names import Names, fold
from latentprep.sources.text import read_text

logger = logging.getLogger(__name__)

_CAPTION_SUFFIXES = (".txt", ".caption")
_LITTER_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_MEDIA_NAME = re.compile(
    r".*\.(3g[p2]|a?png|asf|avif?|bmp|dv|f[4l]v|gif|hei[cf]|jfif|jp[2g]|jpeg|jxl|m2?ts|m[24]v|mkv"
    r"|mov|mp4|mpe?g|mxf|nut|ogv|qt|tiff?|ts|vob|web[mp]|wmv|y4m"
    r"|dpx|exr|h26[45]|hevc|ivf|p[gp]m|rm(vb)?|tga)",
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

    @classmethod
    def open(cls, path: Path, listed_as: str) -> "Folder":
        try:
            with os.scandir(path) as entries:
                is_folder = {e.name: e.is_dir() for e in entries if not e.name.startswith(".")}
        except OSError as error:
            raise UsageError(
                f"{path}: cannot be listed ({error.strerror}). Check its path and permissions."
            ) from error
        names = sorted(is_folder, key=lambda name: (fold(name), name))
        return cls(
            path=path,
            prefix=listed_as and listed_as.rstrip("/\\") + "/",
            names=[name for name in names if not is_folder[name]],
            subfolders=[name for name in names if is_folder[name]],
        )

    @cached_property
    def index(self) -> Names:
        return Names(self.names, lambda name: is_media(self.path / name))

    def sidecar(self, media_name: str, suffixes: Sequence[str]) -> Path | None:
        name = self.index.sidecar(media_name, suffixes)
        return self.path / name if name else None

    def item(self, name: str, caption: str) -> Item:
        return Item(source=self.prefix + name, folder=self.path, name=name).with_caption(caption)

    def captioned_item(self, name: str, caption_file: Path, encoding: str | None) -> Item:
        try:
            # Four bytes are the most that a character takes.
            if (
                caption_file.is_file()
                and caption_file.stat().st_size > 4 * MAX_CAPTION_CHARACTERS + 8
            ):
                limit = f"{MAX_CAPTION_CHARACTERS:,} characters"
                raise UsageError(f"{caption_file}: is over the limit of {limit}. Shorten it.")
            return self.item(name, read_text(caption_file, encoding))
        except UsageError as error:
            problem = Rejected(f"its caption file {error}", Reason.BAD_CAPTION)
            return replace(self.item(name, ""), problem=problem)

    def uncaptioned_item(self, name: str, fix: str) -> Item:
        problem = Rejected(
            f"has no caption, so its trainer leaves it out. {fix}", Reason.NO_CAPTION
        )
        return replace(self.item(name, ""), problem=problem)


def scan(root: Path) -> list[Folder]:
    """List the tree, parents first, without archive litter and our own output."""
    return list(_walk(Folder.open(root, listed_as=""), (root.resolve(),)))


def _walk(folder: Folder, ancestors: tuple[Path, ...]) -> Iterator[Folder]:
    yield folder
    for name in folder.subfolders:
        path = folder.path / name
        if name in _LITTER_FOLDERS or path.resolve() in ancestors:  # a link back up
            continue
        if len(ancestors) > MAX_NESTING:
            raise UsageError(f"{path}: lies over {MAX_NESTING} folders deep. Move it up.")
        child = Folder.open(path, listed_as=folder.prefix + name)
        if not is_output_folder(path):
            yield from _walk(child, (*ancestors, path.resolve()))


def read_folders(folders: Sequence[Folder], encoding: str | None) -> list[Item]:
    items, uncaptioned = [], []
    for folder in folders:
        for name in filter(lambda name: is_media(folder.path / name), folder.names):
            if caption_file := folder.sidecar(name, _CAPTION_SUFFIXES):
                items.append(folder.captioned_item(name, caption_file, encoding))
            else:
                items.append(folder.item(name, ""))
                uncaptioned.append(items[-1].source)
    if uncaptioned:
        logger.warning(
            "%d of %d files have no caption file and get an empty caption, such as %s. "
            "Put a .txt file of the same name beside each, or name a table with --dataset_file.",
            *(len(uncaptioned), len(items), uncaptioned[0]),
        )
    return items


def is_media(path: Path) -> bool:
    """Whether a file is worth probing. A broken clip counts, so that it is reported."""
    if _MEDIA_NAME.fullmatch(path.name):
        return True
    if path.name.lower().endswith(_NEVER_MEDIA_SUFFIXES) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(_MEDIA_MAGIC.match(file.read(12)))
    except OSError:
        return True  # the probe meets the same error and reports it
