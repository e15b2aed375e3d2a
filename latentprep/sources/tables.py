"""Find the tables that a flag names, and open one of any format. Its content tells which."""

import glob
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.core.systems import real_path
from latentprep.sources.columns import Columns
from latentprep.sources.delimited import open_delimited
from latentprep.sources.files import open_regular, open_unzipped
from latentprep.sources.json_rows import looks_like_json, open_json
from latentprep.sources.parquet import read_parquet
from latentprep.sources.rows import Table
from latentprep.sources.text import TextReader

_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def find_tables(names: Sequence[Path], root: Path) -> list[Path]:
    """Each is a file or a pattern, as given or else in `root`."""
    found: dict[Path, Path] = {}
    for name in names:
        files = [path for path in (name, root / name) if path.exists()][:1]
        for path in files or _matches(name, Path()) or _matches(name, root) or [name]:
            if real_path(path) in found:
                raise UsageError(f"{path}: is given twice. Remove one --dataset_file.")
            found[real_path(path)] = path
    return list(found.values())


def open_table(path: Path, columns: Columns, reader: TextReader) -> Table:
    with open_regular(path) as file:
        if file.read(4) == _PARQUET_MAGIC:
            return read_parquet(path)
    with open_unzipped(path) as file:
        magic = file.read(4)
    if magic == _PARQUET_MAGIC:
        raise UsageError(f"{path}: is a gzipped Parquet file. Unzip it.")
    if magic in _WORKBOOK_MAGIC:
        raise UsageError(f"{path}: is a workbook or an archive. Save the sheet as CSV UTF-8.")
    lines = reader.lines(path)
    is_named_json = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl"))
    is_json = is_named_json or looks_like_json("".join(islice(filter(str.strip, lines()), 3)))
    return (open_json if is_json else open_delimited)(lines, path, columns)


def _matches(pattern: Path, folder: Path) -> list[Path]:
    # Path.glob takes no absolute pattern, and would find hidden files such as macOS's ._a.csv.
    names = glob.glob(str(pattern), root_dir=folder, recursive=True)  # noqa: PTH207
    return [folder / name for name in sorted(names) if not (folder / name).is_dir()]
