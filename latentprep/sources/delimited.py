"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.sources.columns import Columns, Row
from latentprep.sources.split_cells import Record, named_width, refuse_split_cells
from latentprep.sources.text import lines_of

logger = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 50


def parse_delimited(text: str, table: Path, columns: Columns) -> dict[str, Row]:
    """Return the rows under their places in the file."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # captions have their own limit
    start, delimiter, header = _find_header(text, table, columns)
    wanted = columns.caption.candidates(header) + columns.media.candidates(header)
    if len(set(wanted)) < len(wanted):
        raise UsageError(f"{table}: two columns have the same name in line {start}. Rename one.")
    has_quoting = True
    try:
        records = list(_records(text, table, start, delimiter, csv.QUOTE_MINIMAL))
    except UsageError:
        if delimiter != "\t" or '""' in text:  # doubled quotes show that cells are quoted
            raise
        # Spreadsheets quote TSV cells, but scripts write quotation marks as they are.
        logger.warning("%s: its quotation marks are read as part of the text.", table)
        has_quoting = False
        records = list(_records(text, table, start, delimiter, csv.QUOTE_NONE))
    width = named_width(header)
    if short := [line for line, cells in records if any(cells) and len(cells) < width]:
        logger.warning(
            "%s: %d rows have fewer cells than the header, such as line %d. Check their captions.",
            *(table, len(short), short[0]),
        )

    rows: dict[str, Row] = {}
    for line, cells in records:
        # A cell under no name is the tail of a caption that was split, unless a name follows.
        if any(cells[width:]):
            raise UsageError(
                f"{table}: line {line} has more cells than the header's {width}. "
                f"Put double quotes around a caption that holds {delimiter!r}."
            )
        if any(cells) and cells != header:  # joined files repeat their header
            rows[f"line {line}"] = dict.fromkeys(header, "") | dict(
                zip(header, cells, strict=False)
            )
    refuse_split_cells(text, table, delimiter, header, records, columns, has_quoting)
    return rows


def _find_header(text: str, table: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """Return the line number, delimiter and cells of the first line that names both columns."""
    lines = islice(enumerate(lines_of(text), 1), _MAX_TITLE_LINES)
    splits = [
        (number, delimiter, [cell.strip() for cell in cells])
        for number, line in lines
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    if not any(any(cells) for _, _, cells in splits):
        raise UsageError(f"{table}: is empty. It needs a header row, then a row for each file.")

    def fit(split: tuple[int, str, list[str]]) -> int:
        return sum(bool(column.candidates(split[2])) for column in (columns.caption, columns.media))

    best = max(splits, key=fit)
    if fit(best) == 2:
        return best
    if fit(best) == 0:
        best = max((s for s in splits if s[0] == splits[0][0]), key=lambda split: len(split[2]))
    lacking = columns.caption if columns.media.candidates(best[2]) else columns.media
    raise lacking.not_found(table, best[2])


def _records(
    text: str, table: Path, header_line: int, delimiter: str, quoting: int
) -> Iterator[Record]:
    """Yield the line number and cells of each record below the header."""
    body = islice(lines_of(text), header_line, None)
    padding = re.compile(r'(?<=[^"]") +$')  # after a closing quote, it trips the strict parser
    reader = csv.reader(
        (padding.sub("", line) for line in body),
        delimiter=delimiter,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
        strict=True,
    )
    # A stray quote that a later one closes would swallow the rows between them without an error.
    name, mark = r"\.(mp4|mov|mkv|webm|avi|gif|jpe?g|png|webp)", re.escape(delimiter)
    last_cell = rf"{mark}[^\s{mark}]*"  # ends at the next mark, or each would rescan the line
    swallowed_row = re.compile(rf"\n[^\n]*{name}{mark}\S|{last_cell}{name}\n", re.IGNORECASE)
    line = header_line + 1
    try:
        for cells in reader:
            if any("\n" in cell and swallowed_row.search(cell) for cell in cells):
                raise csv.Error("it runs over the rows below")
            yield line, [cell.strip() for cell in cells]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{table}: the quoting in line {line} is broken ({error}). Put double quotes around "
            'the whole cell, and write a quote inside it as "".'
        ) from error
