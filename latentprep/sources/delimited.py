"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.sources.columns import Columns, TableRow
from latentprep.sources.split_cells import CsvRecord, named_width, refuse_split_cells

logger = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 50


def parse_delimited(text: str, table: Path, columns: Columns) -> dict[str, TableRow]:
    """Return the rows under their places in the file."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # captions have their own limit
    lines = text.split("\n")
    start, delimiter, header = _find_header(lines[:_MAX_TITLE_LINES], table, columns)
    wanted = columns.caption.candidates(header) + columns.media.candidates(header)
    if len(set(wanted)) < len(wanted):
        raise UsageError(f"{table}: two columns have the same name in line {start}. Rename one.")
    try:
        records = list(_records(lines, table, start, delimiter, csv.QUOTE_MINIMAL))
    except UsageError:
        if delimiter != "\t" or '""' in text:  # doubled quotes show that cells are quoted
            raise
        # Spreadsheets quote TSV cells, but scripts write quotation marks as they are.
        logger.warning("%s: its quotation marks are read as part of the text.", table)
        records = list(_records(lines, table, start, delimiter, csv.QUOTE_NONE))
    # Joined files repeat their header.
    records = [record for record in records if any(record.cells) and record.cells != header]
    width = named_width(header)
    if short := [record.line for record in records if len(record.cells) < width]:
        logger.warning(
            "%s: %d rows have fewer cells than the header, such as line %d. Check their captions.",
            *(table, len(short), short[0]),
        )

    for line, cells, _ in records:
        if any(cells[width:]):
            raise UsageError(
                f"{table}: line {line} has more cells than the header's {width}. "
                f"Put double quotes around a caption that holds {delimiter!r}."
            )
    refuse_split_cells(table, delimiter, header, records, columns)
    return {
        f"line {line}": dict(zip_longest(header, cells[: len(header)], fillvalue=""))
        for line, cells, _ in records
    }


def _find_header(lines: list[str], table: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """Return the line number, delimiter and cells of the first line that names both columns."""
    splits = [
        (number, delimiter, [cell.strip() for cell in cells])
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    if not any(any(cells) for _, _, cells in splits):
        raise UsageError(f"{table}: is empty. It needs a header row, then a row for each file.")

    def fit(split: tuple[int, str, list[str]]) -> int:
        return sum(bool(column.candidates(split[2])) for column in columns)

    best = max(splits, key=fit)
    if fit(best) == 2:
        return best
    if fit(best) == 0:
        best = max((s for s in splits if s[0] == splits[0][0]), key=lambda split: len(split[2]))
    lacking = columns.caption if columns.media.candidates(best[2]) else columns.media
    raise lacking.not_found(table, best[2])


def _records(
    lines: list[str], table: Path, header_line: int, delimiter: str, quoting: int
) -> Iterator[CsvRecord]:
    padding = re.compile(r'(?<=[^"]") +$')  # after a closing quote, it trips the strict parser
    reader = csv.reader(
        (padding.sub("", line) + "\n" for line in lines[header_line:]),
        delimiter=delimiter,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
        strict=True,
    )
    start = header_line
    try:
        for cells in reader:
            if any("\n" in cell and _holds_rows(cell, delimiter) for cell in cells):
                raise csv.Error("it runs over the rows below")
            end = header_line + reader.line_num
            yield CsvRecord(start + 1, list(map(str.strip, cells)), "\n".join(lines[start:end]))
            start = end
    except csv.Error as error:
        raise UsageError(
            f"{table}: the quoting in line {start + 1} is broken ({error}). Put double quotes "
            'around the whole cell, and write a quote inside it as "".'
        ) from error


def _holds_rows(cell: str, delimiter: str) -> bool:
    """Whether a stray quote, closed by a later one, has swallowed rows with their file names."""
    suffix, mark = r"\.(mp4|mov|mkv|webm|avi|gif|jpe?g|png|webp)", re.escape(delimiter)
    name_then_cell, name_ends_row = rf"\n[^\n]*{suffix}{mark}\S", rf"{mark}[^\s{mark}]*{suffix}\n"
    return bool(re.search(f"{name_then_cell}|{name_ends_row}", cell, re.IGNORECASE))
