"""Read a row's time range, or notice that it has one which no flag asks for."""

import datetime
import re
from collections.abc import Collection, Iterator, Sequence

from latentprep.core.errors import Reason, Rejected, UsageError
from latentprep.sources.cells import as_list, is_empty
from latentprep.sources.columns import Header, TableRow, plain_name
from latentprep.sources.item import TimeRange
from latentprep.sources.options import ListingOptions

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_BETWEEN = re.compile(r"\s*(?:-->|[-\u2013;]|,\s)\s*|\s+to\s+|(?<=\d),(?=[^,]*$)")
_UNIT = r"(time|timestamp|frame|frameindex|frameidx|s|sec|secs|second|seconds)"
_USUAL_NAMES = {
    "--time_column": r"timestamps?|times?|(time|frame)?(range|span)s?|segments?|intervals?|clips?",
    "--start_column": rf"(clip)?(start|begin){_UNIT}?|{_UNIT}(start|begin)",
    "--end_column": rf"(clip)?(end|stop){_UNIT}?|{_UNIT}(end|stop)",
}


class TimeColumns:
    """One column with a start and an end, or a column for each."""

    def __init__(self, header: Header, options: ListingOptions) -> None:
        self._both = header.find_if_given("--time_column", options.time_column)
        self._start = header.find_if_given("--start_column", options.start_column)
        self._end = header.find_if_given("--end_column", options.end_column)
        self.names = [name for name in (self._both, self._start, self._end) if name]
        says_frames = any("frame" in name.lower() for name in self.names)
        self._in_frames = options.time_unit == "frames" if options.time_unit else says_frames

    def clips_of(
        self, row: TableRow, captions: Collection[str], whole: Collection[str]
    ) -> Iterator[TableRow]:
        """Deal out parallel lists, but for the columns in `whole`, to a row for each range."""
        first = as_list(row.get(self.names[0]))
        if not first or (self._both and not _are_ranges(first)):
            yield row
            return
        lists = {name: as_list(cell) for name, cell in row.items() if name not in whole}
        parallel = {name: one for name, one in lists.items() if one and len(one) == len(first)}
        for name in (*self.names, *captions):
            is_list = lists.get(name) is not None or str(row.get(name)).startswith(("['", '["'))
            if name not in parallel and (is_list or name in self.names):
                message = f"lists {len(first)} ranges, and its {name!r} is no list of as many."
                yield row | {self.names[0]: Rejected(f"{message} Correct it.", Reason.BAD_CELL)}
                return
        for position in range(len(first)):
            yield row | {name: cells[position] for name, cells in parallel.items()}

    def range_of(self, row: TableRow) -> TimeRange | None:
        """Return None for empty cells, which mean the whole file, or raise `Rejected`."""
        cells = [row.get(name) for name in self.names]
        if isinstance(cells[0], Rejected):
            raise cells[0]
        if all(map(is_empty, cells)):
            return None
        try:
            pair = _pair(cells[0]) if self._both else (row.get(self._start), row.get(self._end))  # type: ignore[arg-type]
            return _range(*pair, self._in_frames)
        except ValueError as error:
            written = " and ".join(repr(cell)[:60] for cell in cells)
            example = "frames 30 and 90" if self._in_frames else "[1.5, 4] or 0:01.5 and 0:04"
            raise Rejected(
                f"has {written} as its range. Give a start and a later end, such as {example}.",
                Reason.BAD_CELL,
            ) from error


class UnaskedTimes:
    """Stops a table whose rows would share one clip, although they describe different ranges."""

    def __init__(self, header: Header, seen: dict[str, tuple[object, ...]]) -> None:
        self._table, self._seen = header.table, seen  # each file's times, in all tables
        self._flags = {
            name: flag
            for flag, pattern in _USUAL_NAMES.items()
            for name in header.names
            if re.fullmatch(pattern, plain_name(name))
        }
        self.names = list(self._flags)

    def check(self, source: str, row: TableRow, caption: object, place: str) -> None:
        cells = tuple(row.get(name) for name in self.names)
        earlier = self._seen.setdefault(source, cells)
        for name, cell, other in zip(self.names, cells, earlier, strict=False):
            if cell != other and self._is_time(name, cell):
                raise self._error(f"{place} lists {source} again, with another {name!r}", row)
            ranges = as_list(cell) or []
            is_parallel = len(ranges) > 1 and len(as_list(caption) or ()) == len(ranges)
            if is_parallel and _are_ranges(ranges) and self._is_time(name, ranges[0]):
                raise self._error(f"{place} lists {len(ranges)} ranges of {source}", row)

    def _is_time(self, name: str, cell: object) -> bool:
        if (ranges := as_list(cell)) and _are_ranges(ranges):
            cell = ranges[0]
        try:
            _range(*_pair(cell), False) if self._flags[name] == "--time_column" else _time(cell)
        except ValueError:
            return False
        return True

    def _error(self, finding: str, row: TableRow) -> UsageError:
        names = {
            flag: name for name, flag in self._flags.items() if self._is_time(name, row.get(name))
        }
        if both := names.pop("--time_column", None):
            names = {"--time_column": both}
        flags = " ".join(f"{flag} {name!r}" for flag, name in names.items())
        return UsageError(
            f"{self._table}: {finding}, so different captions would get the same frames. To cut "
            f"each range from the file, add {flags}. If the clips are cut already, list each "
            "one's own file. If these are no times, rename the column."
        )


def _are_ranges(members: Sequence[object]) -> bool:
    """Tell a list of ranges from one range's two times."""
    texts = (one.lstrip("-") for one in members if isinstance(one, str))
    return any(isinstance(one, list | tuple | dict) for one in members) or any(
        _BETWEEN.search(text) and not (_CLOCK.fullmatch(text) or _NUMBER.fullmatch(text))
        for text in texts
    )


def _pair(cell: object) -> tuple[object, object]:
    if isinstance(cell, dict) and cell.keys() >= {"start", "end"}:
        return cell["start"], cell["end"]
    members = as_list(cell)
    if members is None:
        text = str(cell).strip("[]() ")
        members = list(_BETWEEN.split(text, maxsplit=1))
    start, end = members  # ValueError, unless they are two
    if is_empty(start) or is_empty(end):
        raise ValueError(cell)
    return start, end


def _range(first: object, last: object, in_frames: bool) -> TimeRange:
    start, end = 0.0 if is_empty(first) else _time(first), None if is_empty(last) else _time(last)
    if end is not None and end <= start:
        raise ValueError(end)
    if in_frames and (start % 1 or (end or 0) % 1 or ":" in f"{first}{last}"):
        raise ValueError(start, end)
    return TimeRange(start, end, in_frames)


def _time(cell: object) -> float:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    text = str(cell).strip()
    if clock := _CLOCK.fullmatch(text):
        seconds = float(clock[3].replace(",", "."))
        return round(int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + seconds, 6)
    if not _NUMBER.fullmatch(text) or len(text) > 40:
        raise ValueError(text)
    return float(text)
