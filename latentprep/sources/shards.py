"""Find the tars or the Parquet files that hold a dataset's media, and list what is in them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from latentprep.core.errors import Outage, Rejected
from latentprep.core.url import InputPath
from latentprep.sources.columns import Columns
from latentprep.sources.folders import Folder
from latentprep.sources.item import Item, Listing
from latentprep.sources.options import ListingOptions
from latentprep.sources.parquet import ParquetShard, is_parquet, read_schemas_ahead
from latentprep.sources.rows import list_rows
from latentprep.sources.tars import Tar, read_tars_ahead
from latentprep.sources.text import TextReader
from latentprep.sources.webdataset import read_webdataset

Shard = TypeVar("Shard", Tar, ParquetShard)

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def is_tar(name: str) -> bool:
    """A compressed one counts, so that it is reported."""
    return name.lower().endswith(_TAR_SUFFIXES)


def shards_in(tree: Sequence[Folder]) -> list[InputPath]:
    """Beside tars, a Parquet file only repeats their metadata."""
    for is_shard in (is_tar, is_parquet):
        if found := [one.path / name for one in tree for name in one.names if is_shard(name)]:
            return found
    return []


def read_shards(
    name: InputPath,
    files: list[InputPath],
    root: InputPath,
    columns: Columns,
    reader: TextReader,
    options: ListingOptions,
) -> Listing | None:
    """List the files that `name` stands for, or return None if they are not shards."""
    rejected: dict[InputPath, Item] = {}

    def opened(open_shard: Callable[[InputPath, str], Shard]) -> Iterator[Shard]:
        for file in files:
            source = _as_listed(file, root)
            shard = try_shard(open_shard, file, source)
            problem = shard.damage if isinstance(shard, Tar) else shard
            if isinstance(problem, Rejected):
                rejected[file] = Item(
                    source=source, folder=file.parent, name=file.name, problem=problem
                )
            if not isinstance(shard, Rejected):
                yield shard

    if files and all(is_tar(file.name) for file in files):
        read_tars_ahead(files, reader.remembered)
        table, unsound = read_webdataset(
            name, lambda: opened(lambda file, source: Tar.open(file, source, reader)), columns
        )
        tables, kind = [table], "webdataset"
    elif all(is_parquet(file.name) for file in files):
        read_schemas_ahead(files, reader.remembered)
        shards = list(
            opened(lambda file, source: ParquetShard.open(file, source, reader.remembered))
        )
        if not any(shard.media_columns for shard in shards):
            return None
        tables, kind, unsound = [shard.table() for shard in shards], "Parquet", []
    else:
        return None
    layout = f"{name}, as {len(files)} {kind} shard{'s' * (len(files) > 1)}"
    listing = list_rows(layout, [replace(table, root=root) for table in tables], columns, options)
    items = [*listing.items, *unsound, *rejected.values()]
    return replace(listing, items=items, has_caption_files=kind == "webdataset")


def try_shard(
    open_shard: Callable[[InputPath, str], Shard], file: InputPath, source: str
) -> Shard | Rejected:
    """A bad shard costs only its own samples. An outage says nothing of them, and stops the run."""
    try:
        return open_shard(file, source)
    except Outage:
        raise
    except OSError as error:
        return Rejected.from_os_error(error)
    except Rejected as error:
        return error


def _as_listed(file: InputPath, root: InputPath) -> str:
    text, start = (one.as_posix() if isinstance(one, Path) else str(one) for one in (file, root))
    return text.removeprefix(f"{start.rstrip('/')}/")
