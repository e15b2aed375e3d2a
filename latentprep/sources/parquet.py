"""Parquet, through the optional pyarrow."""

from importlib.util import find_spec
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.sources.columns import Columns, TableRow


def read_parquet(table: Path, columns: Columns) -> dict[str, TableRow]:
    """Return the rows under their places in the file."""
    if not find_spec("pyarrow"):
        raise UsageError(f"{table}: is a Parquet file. To read it, run: pip install pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with table.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            header = parquet.schema_arrow.names
            wanted = []  # the others may hold whole videos
            for column in (columns.media, columns.caption):
                if not column.candidates(header):
                    raise column.not_found(table, header)
                wanted += column.candidates(header)
            rows = parquet.read(columns=wanted).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(
            f"{table}: cannot be read as Parquet ({error}). Write it again."
        ) from error
    return {f"row {number}": row for number, row in enumerate(rows, 1)}
