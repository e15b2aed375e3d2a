"""JSON and JSON Lines."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latentprep.core.errors import UsageError
from latentprep.sources.columns import Columns, TableRow

_JSON_START = re.compile(r'\s*(\{|\[\s*([]{"]|\[\s*[][{"]))')  # but not TOML's [table] or [[table]]
_NOT_SPACE = re.compile(r"\S")


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def json_document(text: str, file: Path) -> Any:
    """Parse a file that holds one value. Numbers come as text."""
    values = [value for _, value in _values(text, file)]
    if len(values) != 1:
        raise UsageError(f"{file}: should hold one JSON value, but has {len(values)}. Correct it.")
    return values[0]


def parse_json(text: str, table: Path, columns: Columns) -> dict[str, TableRow]:
    """Return the rows under their places in the file."""
    values = list(_values(text, table))
    rows = {f"row {number} (line {line})": value for number, (line, value) in enumerate(values, 1)}
    if len(values) == 1:
        listed = _unwrap(values[0][1], columns)
        rows = {f"row {number}": row for number, row in enumerate(listed, 1)}
    for place, row in rows.items():
        if not isinstance(row, dict):
            example = '{"video": "a.mp4", "caption": "a cat"}'
            raise UsageError(f"{table}: {place} is not an object. Write it like {example}.")
    return rows


def _unwrap(document: Any, columns: Columns) -> list[Any]:
    """Find the rows in a document that is not one row a line."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or columns.media.candidates(document):
        return [document]
    tables = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) == 1:  # {"data": [...]}
        return tables[0]
    if all("." in key for key in document):  # {"a.mp4": "a cat"}
        media, caption = (c.asked or c.default for c in (columns.media, columns.caption))
        return [
            {media: key} | (value if isinstance(value, dict) else {caption: value})
            for key, value in document.items()
        ]
    return [document]


def _values(text: str, table: Path) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its line number."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {sys.intern(name): value for name, value in pairs}  # rows share their keys
        if len(fields) < len(pairs):
            raise UsageError(f"{table}: an object from line {line} on repeats a key. Remove one.")
        return fields

    # Numbers stay as they were written: a caption of 1.50 is not 1.5.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=unique)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{table}: is not valid JSON in line {error.lineno}, column {error.colno} "
                f"({error.msg}). Correct or remove that line."
            ) from error
        except RecursionError as error:
            raise UsageError(f"{table}: line {line} nests too deeply. Flatten it.") from error
        yield line, value
