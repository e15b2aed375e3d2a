"""Tar shards that hold the cache's own files, byte for byte, and an index."""

import json
import tarfile
from collections.abc import Iterator
from functools import partial

from latentprep.plan.sample import TEXT_KINDS
from latentprep.store.rows import Row
from latentprep.tools.export.cache import Cache, tensor_files
from latentprep.tools.export.mirror import Output
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.shards import shards_of

_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def check(cache: Cache, options: ExportOptions) -> None:
    """Any cache will do, since the index says how its tensors were made."""


def plan(cache: Cache, options: ExportOptions) -> Iterator[Output]:
    listed, size_of = [], partial(_sample_size, cache)
    for shard in shards_of(
        cache, size_of, limit=options.shard_size, empty_size=len(_END_OF_ARCHIVE)
    ):
        name = f"{shard.stem}.tar"
        yield Output(name, shard.key(cache), partial(_archive, cache, shard.rows))
        sizes = {"num_samples": len(shard.rows), "bytes": shard.size}
        listed.append({"path": name, **sizes, **shard.bucket._asdict()})
    index = {"num_samples": cache.census.num_rows, **cache.description}
    for field in (f"empty_{kind}" for kind in TEXT_KINDS):
        path = cache.info[field]
        index[field] = path and f"{field}.pt"
        if path:
            yield Output(f"{field}.pt", cache.key_of(path, [path]), partial(cache.read, path))
    index["shards"] = sorted(listed, key=lambda shard: str(shard["path"]))
    yield Output.index("index.json", json.dumps(index, indent=2) + "\n")


def caveats(cache: Cache, options: ExportOptions) -> Iterator[str]:
    return iter(())


def _texts(row: Row) -> dict[str, bytes]:
    return {"json": json.dumps(row).encode(), "txt": row["prompt"].encode()}


def _tensors(row: Row) -> dict[str, str]:
    """Return each path under its member's suffix. The library decodes .pth, and not .pt."""
    return {
        ".".join(filter(None, (variant, kind, "pth"))): path
        for kind, variant, path in tensor_files(row)
    }


def _sample_size(cache: Cache, row: Row) -> int:
    sizes = {suffix: len(data) for suffix, data in _texts(row).items()}
    sizes |= {suffix: cache.size(path) for suffix, path in _tensors(row).items()}
    return sum(
        len(_header(row, suffix, size)) + size + len(_padding(size))
        for suffix, size in sizes.items()
    )


def _archive(cache: Cache, rows: list[Row]) -> Iterator[bytes]:
    for row in rows:
        tensors = {suffix: cache.read(path) for suffix, path in _tensors(row).items()}
        for suffix, data in (_texts(row) | tensors).items():
            yield from (_header(row, suffix, len(data)), data, _padding(len(data)))
    yield _END_OF_ARCHIVE


def _header(row: Row, suffix: str, size: int) -> bytes:
    member = tarfile.TarInfo(f"{row['id']}.{suffix}")
    member.size = size
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
