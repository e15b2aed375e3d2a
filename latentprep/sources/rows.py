"""Rows become items here, whether they come from a table or from a container."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from latentprep.core.errors import Reason, Rejected, UsageError
from latentprep.sources.cells import as_list, is_empty
from latentprep.sources.columns import Columns, TableRow, find_column
from latentprep.sources.item import Item, make_item
from latentprep.sources.options import NO_OPTIONS, ListingOptions
from latentprep.sources.partners import with_partners

# Rows after their places, such as "line 7". A cell that names a file holds its path, or an `Item`
# if the file lies inside a container.
Rows = Iterable[tuple[str, TableRow]]


@dataclass(frozen=True, kw_only=True)
class Table:
    path: Path  # for messages
    header: Sequence[str]
    # Goes through the rows, anew at each call. It may leave out the columns that are not named.
    read: Callable[[Collection[str]], Rows]
    has_types: bool = True  # False where numbers are written as text is, as in a CSV
    root: Path = Path()  # what its paths are relative to
    prefix: str = ""  # goes before each path in its `source`

    @classmethod
    def of(cls, path: Path, rows: Mapping[str, TableRow]) -> "Table":
        header = list(dict.fromkeys(name for row in rows.values() for name in row))
        return cls(path=path, header=header, read=lambda _: rows.items())

    def cells(self, names: Collection[str]) -> Iterator[TableRow]:
        for _, row in self.read(names):
            yield row


def items_of(
    tables: Sequence[Table], columns: Columns, options: ListingOptions = NO_OPTIONS
) -> list[Item]:
    """Give all the tables of a listing at once."""
    return [item for table in tables if table.header for item in _items(table, columns, options)]


def _items(table: Table, columns: Columns, options: ListingOptions) -> Iterator[Item]:
    media_names, caption_names = (
        column.choose(table.path, table.header, table.cells)
        for column in (columns.media, columns.caption)
    )
    partner_names = {
        role: [find_column(f"--{role}_column", name, table.path, table.header) for name in names]
        for role, names in options.partner_columns().items()
    }
    wanted = [*media_names, *caption_names, *chain(*partner_names.values())]
    for place, row in table.read(wanted):
        item = _file(_cell(row, media_names), table, place)
        for role, names in partner_names.items():
            cells = (one for name in names for one in _members(row.get(name)))
            files = [_file(cell, table, place) for cell in cells if not is_empty(cell)]
            item = with_partners(item, role, files, f"in {table.path}, {place}. Fill in the cell.")
        cell = _cell(row, caption_names)
        for caption in (cell or [None]) if isinstance(cell, list) else [cell]:
            yield item.with_caption(_as_text(caption, table, place))


def _file(cell: object, table: Table, place: str) -> Item:
    if isinstance(cell, Item):
        return cell
    entry = _as_text(cell, table, place).strip()
    if not entry:
        problem = Rejected("names no file. Fill in or remove the row.", Reason.MISSING)
        source = f"{table.prefix}{table.path.name}, {place}"
        return Item(source=source, folder=table.root, problem=problem)
    item = make_item(table.root, entry, "")
    return replace(item, source=table.prefix + entry) if table.prefix else item


def _members(cell: object) -> list[object]:
    members = as_list(cell)
    return [cell] if members is None else members


def _cell(row: TableRow, names: list[str]) -> object:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def _as_text(value: object, table: Table, place: str) -> str:
    if is_empty(value):
        return ""
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if not isinstance(value, str):
        raise UsageError(
            f"{table.path}: {place} holds a {type(value).__name__} where a path or a caption "
            "belongs. Pick text columns with --video_column and --caption_column."
        )
    return value
