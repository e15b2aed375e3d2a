"""A table of any supported format becomes items. Its content tells the format."""

from dataclasses import replace
from pathlib import Path

from latentprep.core.errors import Reason, Rejected, UsageError
from latentprep.sources.columns import Columns, TableRow
from latentprep.sources.delimited import parse_delimited
from latentprep.sources.files import open_regular
from latentprep.sources.item import Item, make_item
from latentprep.sources.json_rows import looks_like_json, parse_json
from latentprep.sources.parquet import read_parquet
from latentprep.sources.text import TextReader

_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(root: Path, table: Path, columns: Columns, reader: TextReader) -> list[Item]:
    """Read a table whose paths are relative to `root`."""
    places = _read_rows(table, columns, reader)
    if not places:
        return []
    rows = list(places.values())
    header = list(dict.fromkeys(name for row in rows for name in row))
    media_names = columns.media.choose(table, header, rows)
    caption_names = columns.caption.choose(table, header, rows)

    del rows

    items = []
    for place in list(places):
        row = places.pop(place)  # so that a large table is never held twice
        entry = _as_text(_cell(row, media_names), table, place).strip()
        cell = _cell(row, caption_names)
        for value in (cell or [None]) if isinstance(cell, list) else [cell]:
            item = make_item(root, entry, _as_text(value, table, place))
            if not entry:
                problem = Rejected("names no file. Fill in or remove the row.", Reason.MISSING)
                item = replace(item, source=f"{table.name}, {place}", problem=problem)
            items.append(item)
    return items


def _read_rows(table: Path, columns: Columns, reader: TextReader) -> dict[str, TableRow]:
    with open_regular(table) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return read_parquet(table, columns)
    if magic in _WORKBOOK_MAGIC:
        raise UsageError(f"{table}: is a workbook or an archive. Save the sheet as CSV UTF-8.")
    text = reader.read(table)
    is_json = table.suffix.lower() in (".json", ".jsonl") or looks_like_json(text)
    return (parse_json if is_json else parse_delimited)(text, table, columns)


def _cell(row: TableRow, names: list[str]) -> object:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def _as_text(value: object, table: Path, place: str) -> str:
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if not isinstance(value, str):
        raise UsageError(
            f"{table}: {place} holds a {type(value).__name__} where a path or a caption belongs. "
            "Pick text columns with --video_column and --caption_column."
        )
    return value
