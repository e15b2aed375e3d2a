"""One listed input, and how a list's entry becomes one."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from latentprep.errors import Reason, Rejected
from latentprep.marker import EMPTY_CAPTION_LINE

MAX_CAPTION_CHARACTERS = 100_000
MAX_NESTING = 32

_PROTOCOL = re.compile(r"[a-z][a-z0-9+.-]+(,[^/]*)?:", re.IGNORECASE)  # one letter is a drive


@dataclass(frozen=True, kw_only=True, slots=True)
class Item:
    """A media file with one caption. The two never travel apart."""

    source: str  # the path as listed
    path: Path
    caption: str
    problem: Rejected | None = None  # known from the list alone


@dataclass(frozen=True, kw_only=True, slots=True)
class Listing:
    layout: str  # where the items were found, in words
    items: list[Item]


def make_item(root: Path, entry: str, caption: str) -> Item:
    """Pair a path as listed, relative to `root`, with a caption."""
    caption = caption.replace("\r\n", "\n").strip()
    if caption == EMPTY_CAPTION_LINE:
        caption = ""
    path = _locate(root, entry)
    problem = _entry_problem(entry, path) or _caption_problem(caption)
    return Item(source=entry, path=path, caption="" if problem else caption, problem=problem)


def _locate(root: Path, entry: str) -> Path:
    """Find the file whichever system wrote the list. The entry as it stands is tried first."""
    portable = entry.strip('"').replace("\\", "/")  # Windows copies paths in quotes
    if portable == entry and entry.isascii():
        return root / entry
    # macOS decomposes accents in names.
    spellings = (entry, portable, *(unicodedata.normalize(f, portable) for f in ("NFC", "NFD")))
    return root / next((name for name in spellings if os.path.lexists(root / name)), portable)


def _entry_problem(entry: str, path: Path) -> Rejected | None:
    if "\0" in entry or not _encodes(entry, "surrogateescape"):
        return Rejected("is not a possible file name. Correct the list.", Reason.MISSING)
    if _PROTOCOL.match(entry) and not os.path.lexists(path):
        message = "is an address, which is never followed. Download it and list the local file."
        return Rejected(message, Reason.NOT_LOCAL)
    return None


def _caption_problem(caption: str) -> Rejected | None:
    if len(caption) > MAX_CAPTION_CHARACTERS:
        return Rejected(
            f"has a caption of {len(caption):,} characters, over the limit of "
            f"{MAX_CAPTION_CHARACTERS:,}. Shorten it.",
            Reason.BAD_CAPTION,
        )
    if not _encodes(caption, "strict"):
        message = "has half of a surrogate pair in its caption, as from a cut emoji. Remove it."
        return Rejected(message, Reason.BAD_CAPTION)
    return None


def _encodes(text: str, errors: str) -> bool:
    try:
        text.encode("utf-8", errors)
    except UnicodeEncodeError:
        return False
    return True
