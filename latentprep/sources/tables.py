"""Open a table of any supported format. Its content tells the format."""

from dataclasses import replace
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.sources.columns import Columns
from latentprep.sources.delimited import parse_delimited
from latentprep.sources.files import open_regular
from latentprep.sources.json_rows import looks_like_json, parse_json
from latentprep.sources.parquet import read_parquet
from latentprep.sources.rows import Table
from latentprep.sources.text import TextReader

_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_table(path: Path, columns: Columns, reader: TextReader) -> Table:
    with open_regular(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return read_parquet(path)
    if magic in _WORKBOOK_MAGIC:
        raise UsageError(f"{path}: is a workbook or an archive. Save the sheet as CSV UTF-8.")
    text = reader.read(path)
    if path.suffix.lower() in (".json", ".jsonl") or looks_like_json(text):
        return Table.of(path, parse_json(text, path, columns))
    return replace(Table.of(path, parse_delimited(text, path, columns)), has_types=False)
