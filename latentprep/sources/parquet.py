"""Parquet, through the optional pyarrow."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from latentprep.core.errors import UsageError
from latentprep.sources.rows import Rows, Table

_ROWS_AT_ONCE = 4096


def read_parquet(table: Path) -> Table:
    def read(names: Collection[str]) -> Rows:
        with _opened(table) as parquet:
            batches = parquet.iter_batches(_ROWS_AT_ONCE, columns=list(dict.fromkeys(names)))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", row

    with _opened(table) as parquet:
        return Table(path=table, header=parquet.schema_arrow.names, read=read)


@contextmanager
def _opened(table: Path) -> Iterator[Any]:
    if not find_spec("pyarrow"):
        raise UsageError(f"{table}: is a Parquet file. To read it, run: pip install pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with table.open("rb") as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(
            f"{table}: cannot be read as Parquet ({error}). Write it again."
        ) from error
