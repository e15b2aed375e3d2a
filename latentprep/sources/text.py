"""Read users' text files in whatever encoding their editor chose."""

import codecs
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.sources.files import open_regular
from latentprep.sources.item import MAX_CAPTION_CHARACTERS

logger = logging.getLogger(__name__)

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# What text in other code pages looks like when it is read as Windows-1252. Statistical detectors
# need more text than a caption has.
_NOT_WESTERN = re.compile(
    r"[\x00-\x08\ufffd]"  # bytes that Windows-1252 text does not have
    r"|[\xc0-\xff]{3}|[^\x00-\x7f\u2013\u2014\u2018\u2019\u201c\u201d\u2026\xa0\xab\xbb]{4}"
    r"|[\u0192\u201a\u02c6\u2020\u2021\u2030].[\u0192\u201a\u02c6\u2020\u2021\u2030]"  # Shift JIS
    r"|[^\W\d][\xa3\xa5\xaf\xb3\xb9\xbe\xbf][a-z]"  # Central European letters, seen as signs
    r"|[\xc2\xc3][\xa1-\xaa\xac-\xba\xbc-\xbf]|\xe2\u20ac"  # UTF-8, with a stray byte elsewhere
)


class BadCaptionFile(UsageError):
    """Where the file is one input's own, only that input is rejected."""


def read_text(path: Path, encoding: str | None) -> str:
    """Return the file's text, with "\\n" for every line ending.

    `encoding` applies to files that are not Unicode, so a folder may mix the two.
    """
    with open_regular(path, once=True) as file:
        return _as_text(file.read(), path, encoding)


def read_caption_file(path: Path, encoding: str | None) -> str:
    max_bytes = 4 * MAX_CAPTION_CHARACTERS + 8  # four bytes are the most that a character takes
    try:
        with open_regular(path) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                limit = f"{MAX_CAPTION_CHARACTERS:,} characters"
                raise UsageError(f"{path}: is over the limit of {limit}. Shorten it.")
            return _as_text(file.read(), path, encoding)
    except UsageError as error:
        raise BadCaptionFile(str(error)) from error


def _as_text(data: bytes, path: Path, encoding: str | None) -> str:
    text = _decode(data, path, encoding)
    # Joining files leaves byte order marks in the middle.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def lines_of(text: str) -> Iterator[str]:
    """Yield the lines with their endings. StringIO would copy the text at four bytes a letter."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _decode(data: bytes, path: Path, encoding: str | None) -> str:
    known = _unicode_encoding(data) or encoding
    if known:
        try:
            return data.decode(known)
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{path}: is not valid {known} at byte {error.start}. "
                "Save it as UTF-8, or name its encoding with --encoding."
            ) from error
    text = data.decode("cp1252", errors="replace")
    if odd := _NOT_WESTERN.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise UsageError(
            f"{path}: is not UTF-8, and line {line} does not look like Windows-1252. Save it as "
            "UTF-8, or name its encoding, as in --encoding cp1251, cp1250, gbk or shift_jis."
        )
    accented = re.search(r".{0,15}[^\x00-\x7f].{0,15}", text)
    logger.warning(
        "%s: is not UTF-8, so it is read as Windows-1252: %r. If that is wrong, use --encoding.",
        *(path, accented[0] if accented else ""),
    )
    return text


def _unicode_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data:  # UTF-16 without a mark: ASCII leaves every other byte zero
        even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
        if max(even, odd) > 4 * min(even, odd) + min(len(data), 4096) / 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        return None
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return None
    return "utf-8"
