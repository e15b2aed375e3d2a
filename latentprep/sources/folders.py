"""Media files in a folder tree, with their captions in files beside them."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from latentprep.errors import Reason, Rejected, UsageError
from latentprep.marker import INFO_FILE, is_output_folder
from latentprep.sources.item import MAX_CAPTION_CHARACTERS, MAX_NESTING, Item, make_item
from latentprep.sources.text import read_text

logger = logging.getLogger(__name__)

Tree = dict[Path, list[str]]  # each folder's file names, sorted

_CAPTION_SUFFIXES = (".txt", ".caption")
_MEDIA_NAME = re.compile(
    r".*\.(3g[p2]|a?png|asf|avif?|bmp|dv|f[4l]v|gif|hei[cf]|jfif|jp[2g]|jpeg|jxl|m2?ts|m[24]v|mkv"
    r"|mov|mp4|mpe?g|mxf|nut|ogv|qt|tiff?|ts|vob|web[mp]|wmv|y4m)",
    re.IGNORECASE | re.DOTALL,
)
_NEVER_MEDIA_SUFFIXES = (*_CAPTION_SUFFIXES, ".m4a", ".mka", ".part", ".crdownload", ".lrv", ".thm")
_MEDIA_MAGIC = re.compile(
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....(AVI |WEBP)|\xff\xd8\xff|\x89PNG|GIF8|FLV\x01", re.DOTALL
)


def scan(root: Path) -> Tree:
    """List the tree, without hidden files, archive litter and our own output."""
    return dict(_walk(root, ()))


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[tuple[Path, list[str]]]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    if len(ancestors) > MAX_NESTING:
        raise UsageError(f"{folder}: lies over {MAX_NESTING} folders deep. Move it up.")
    try:
        with os.scandir(folder) as entries:
            is_folder = {e.name: e.is_dir() for e in entries if not e.name.startswith(".")}
        if ancestors and INFO_FILE in is_folder and is_output_folder(folder):
            return
    except OSError as error:
        raise UsageError(
            f"{folder}: cannot be listed ({error.strerror}). Check its permissions, or move it."
        ) from error
    names = sorted(is_folder, key=lambda name: (_fold(name), name))
    yield folder, [name for name in names if not is_folder[name]]
    for name in names:
        if is_folder[name] and name not in ("__MACOSX", "lost+found"):
            yield from _walk(folder / name, (*ancestors, real))


def read_folders(root: Path, tree: Tree, encoding: str | None) -> list[Item]:
    items, uncaptioned = [], []
    for folder, names in tree.items():
        caption_files = defaultdict(list)
        for name in names:
            if name.lower().endswith(_CAPTION_SUFFIXES):
                caption_files[_fold(name)].append(name)
        for name in filter(lambda name: is_media(folder / name), names):
            entry = (folder / name).relative_to(root).as_posix()
            caption_file = _caption_file(name, caption_files)
            if caption_file:
                items.append(_captioned(root, entry, folder / caption_file, encoding))
            else:
                items.append(make_item(root, entry, ""))
                uncaptioned.append(entry)
    if uncaptioned:
        logger.warning(
            "%d of %d files have no caption file and get an empty caption, such as %s. "
            "Put a .txt file of the same name beside each.",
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


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _caption_file(media_name: str, caption_files: dict[str, list[str]]) -> str | None:
    for stem in (media_name, Path(media_name).stem):  # x.mp4.txt tells x.mp4 from x.mov
        for suffix in _CAPTION_SUFFIXES:
            if matches := caption_files.get(_fold(stem + suffix)):
                return next((name for name in matches if name.startswith(stem)), matches[0])
    return None


def _captioned(root: Path, entry: str, caption_file: Path, encoding: str | None) -> Item:
    try:
        # Four bytes are the most that a character takes.
        if caption_file.is_file() and caption_file.stat().st_size > 4 * MAX_CAPTION_CHARACTERS + 8:
            limit = f"{MAX_CAPTION_CHARACTERS:,} characters"
            raise UsageError(f"{caption_file}: is over the limit of {limit}. Shorten it.")
        return make_item(root, entry, read_text(caption_file, encoding))
    except UsageError as error:
        problem = Rejected(f"its caption file {error}", Reason.BAD_CAPTION)
        return replace(make_item(root, entry, ""), problem=problem)
