"""Read users' text files in whatever encoding their editor chose."""

import codecs
import io
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from latentprep.core.errors import UsageError
from latentprep.core.url import InputPath
from latentprep.sources.cells import FileText
from latentprep.sources.fetched import fetched
from latentprep.sources.files import open_regular, open_unzipped
from latentprep.sources.item import MAX_CAPTION_CHARACTERS, Listing
from latentprep.sources.remembered import ListingMemo, Remembered

logger = logging.getLogger(__name__)

_UNICODE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r"),
    *("cp932", "euc-jp", "gb18030", "big5hkscs", "cp949"),
)
# A caption's one or two accents fit many code pages. Without this weight, about one Western
# caption in 25 is read in another.
_WEIGHTS = {"cp1252": 8}
_WARNINGS_PER_ENCODING = 3
_MAX_CAPTION_BYTES = 4 * MAX_CAPTION_CHARACTERS + 8  # no character takes over four
_ADVICE = "Save it as UTF-8, or name its encoding with --encoding."


# Goes through a file's lines, without their endings, anew at each call.
Lines = Callable[[], Iterator[str]]


class BadCaptionFile(UsageError):
    """Where the file is one input's own, only that input is rejected."""


class TextReader:
    """Reads the text files of one listing, with "\\n" for every line ending."""

    def __init__(self, encoding: str | None, memo: ListingMemo | None = None) -> None:
        self.remembered = Remembered(memo)
        self._encoding = encoding  # of files that are not Unicode, so a folder may mix the two
        self._guessed: dict[str, None] = {}  # the files' names, in order
        self._counts = Counter[str]()  # of those files, by encoding

    def read(self, path: InputPath) -> str:
        with open_regular(fetched(path, self.remembered), once=True) as file:
            return self._as_text(file.read(), path)

    def lines(self, path: InputPath) -> Lines:
        """A file in UTF-8 is never held in memory. It may be gzipped."""
        if _is_utf8(path):
            return partial(_utf8_lines, path)
        with open_unzipped(path) as file:
            return self._as_text(file.read(), path).split("\n").__iter__

    def read_caption(self, path: InputPath) -> str:
        try:
            with open_regular(fetched(path, self.remembered)) as file:
                data = file.read(_MAX_CAPTION_BYTES + 1)
        except UsageError as error:
            raise BadCaptionFile(str(error)) from error
        if len(data) > _MAX_CAPTION_BYTES:
            limit = f"{MAX_CAPTION_CHARACTERS:,} characters"
            raise BadCaptionFile(f"{path}: is over the limit of {limit}. Shorten it.")
        return self.decode_caption(data, path)

    def decode_caption(self, data: bytes, name: object) -> str:
        try:
            return FileText(self._as_text(data, name))
        except UsageError as error:
            raise BadCaptionFile(str(error)) from error

    def finish(self, listing: Listing) -> Listing:
        """Record the files whose encoding was guessed, and count them if some had no warning."""
        if max(self._counts.values(), default=0) > _WARNINGS_PER_ENCODING:
            counts = ", ".join(f"{count} as {name}" for name, count in self._counts.most_common())
            logger.warning("Of the files that are not Unicode, we read %s.", counts)
        return replace(listing, guessed_encodings=tuple(self._guessed))

    def _as_text(self, data: bytes, path: object) -> str:
        try:
            # UTF-16 without a byte order mark may be valid UTF-8, with a null in each letter.
            text = self._decode(data, path) if b"\0" in data else data.decode("utf-8")
        except UnicodeDecodeError:
            text = self._decode(data, path)
        # Joining files leaves byte order marks in the middle.
        return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")

    def _decode(self, data: bytes, path: object) -> str:
        detected = _detect(data)
        encoding = detected if detected in _UNICODE else self._encoding or detected
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{path}: is not valid {encoding} at byte {error.start}. {_ADVICE}"
            ) from error
        if "\0" in text:
            raise UsageError(f"{path}: has null bytes, which no text has. {_ADVICE}")
        if detected not in _UNICODE and not self._encoding and str(path) not in self._guessed:
            self._guessed[str(path)] = None
            self._counts[encoding] += 1
            if self._counts[encoding] <= _WARNINGS_PER_ENCODING:
                at = next((at for at, letter in enumerate(text) if not letter.isascii()), 0)
                logger.warning(
                    "%s: is not UTF-8, so it is read as %s: %r. If that is wrong, use --encoding.",
                    *(path, encoding, text[max(at - 15, 0) : at + 25]),
                )
        return text


def _is_utf8(path: InputPath) -> bool:
    with open_unzipped(path) as file:
        try:
            texts = codecs.iterdecode(iter(partial(file.read, 1 << 20), b""), "utf-8")
            return not any("\0" in text for text in texts)
        except UnicodeDecodeError:
            return False


def _utf8_lines(path: InputPath) -> Iterator[str]:
    with open_unzipped(path) as file, io.TextIOWrapper(file, "utf-8") as lines:
        for line in lines:
            yield line.removesuffix("\n").replace("\ufeff", "")


def _detect(data: bytes) -> str:
    """Return the likeliest encoding of a file that is not sound UTF-8."""
    import chardet  # slow to import, and most runs meet only UTF-8

    if b"\0" in data:
        evidence = data * 5 if len(data) < 10 else data  # chardet needs ten bytes to see UTF-16
    else:  # it judges by the start, where a long table may have only ASCII
        evidence = b"\n".join(line for line in data.splitlines() if not line.isascii())
    found = chardet.detect_all(
        evidence,
        ignore_threshold=True,
        include_encodings=_UNICODE + _CODE_PAGES,
        compat_names=False,
    )
    best = max(found, key=lambda one: one["confidence"] * _WEIGHTS.get(one["encoding"] or "", 1))
    if best["encoding"] not in _UNICODE and _is_damaged_utf8(data):
        return "utf-8"  # a code page would garble all its sound letters
    return best["encoding"] or "utf-8"


def _is_damaged_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", errors="replace")
    num_stray, num_not_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    return text.startswith("\ufeff") or num_stray < num_not_ascii / 2
