"""Notice a caption that an unquoted delimiter has split, where its tail fills the next column."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.sources.columns import Columns

logger = logging.getLogger(__name__)

Record = tuple[int, list[str]]  # its first line's number, and its cells


def refuse_split_cells(
    text: str,
    table: Path,
    delimiter: str,
    header: list[str],
    records: Sequence[Record],
    columns: Columns,
    has_quoting: bool,
) -> None:
    """Stop at a row that may have a cell too many, although its surplus cells are empty."""
    media, captions = (
        [header.index(name) for name in column.candidates(header)]
        for column in (columns.media, columns.caption)
    )
    # A split before the path's column shifts the path too, so the row is rejected as missing.
    exposed = [at for at in range(min(media), max(captions) + 1) if at not in media]
    widths = {len(cells) for _, cells in records if any(cells) and cells != header}
    if not exposed or not widths:
        return
    narrowest = min(len(header), *widths)
    num_named = named_width(header)
    usual = min((width for width in widths if width >= num_named), default=num_named)

    has_warned, lines = False, text.split("\n")
    ends = [line for line, _ in records[1:]] + [len(lines) + 1]
    for (line, cells), end in zip(records, ends, strict=True):
        is_wide = len(cells) > narrowest
        if cells == header or (has_warned and not is_wide):
            continue
        has_surplus = is_wide and usual < len(cells) != len(header)
        for at in exposed:
            if at + 1 >= len(cells) or at + 1 in media or not (cells[at] and cells[at + 1]):
                continue
            record = "\n".join(lines[line - 1 : end - 1])
            is_suspect = has_surplus and at in captions
            if not is_suspect and f" {cells[at + 1]}" not in record:  # spares most rows the split
                continue
            written = _as_written(record, delimiter) if has_quoting else record.split(delimiter)
            head, tail = written[at : at + 2]
            if has_quoting and any(cell.lstrip().startswith('"') for cell in (head, tail)):
                continue
            # Prose has a space after its comma. So has a padded table, but after every one.
            is_prose = tail.startswith(" ") and not head.startswith(" ")
            if is_prose and not is_wide:
                logger.warning(
                    "%s: in line %d, %r is read as the next column, and not as the rest of %r. If "
                    "that is wrong, put double quotes around each cell that holds %r.",
                    *(table, line, cells[at + 1][:40], cells[at][-40:], delimiter),
                )
                has_warned = True
                break
            if is_suspect or is_prose:
                raise UsageError(
                    f"{table}: line {line} has more cells than the header or other rows, so "
                    f"{cells[at + 1][:40]!r} may be the rest of {cells[at][-40:]!r} and not a cell "
                    f"of its own. Put double quotes around the whole {header[at]!r} cell, or give "
                    "every row as many cells as the header."
                )


def named_width(header: list[str]) -> int:
    return max(position for position, name in enumerate(header, 1) if name)


def _as_written(record: str, delimiter: str) -> list[str]:
    """Split a record, and keep the quotes and the padding that the csv module drops."""
    mark = re.escape(delimiter)
    return re.findall(rf'( *+"(?:[^"]++|"")*+" *+|[^{mark}]*+){mark}', record + delimiter)
