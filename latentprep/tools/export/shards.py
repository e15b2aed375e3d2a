"""Group rows into files of one bucket each, bounded in size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from latentprep.core.errors import UsageError
from latentprep.core.hashing import digest
from latentprep.store.rows import Row
from latentprep.tools.export.cache import Cache
from latentprep.tools.export.census import Bucket


@dataclass
class Shard:
    bucket: Bucket
    number: int  # within its bucket
    size: int  # in bytes
    rows: list[Row] = field(default_factory=list)

    @property
    def stem(self) -> str:
        return f"{self.bucket}/{self.number:05d}"

    def key(self, cache: Cache) -> str:
        return digest([cache.key_of_row(row) for row in self.rows])


def shards_of(
    cache: Cache, size_of: Callable[[Row], int], *, limit: int, empty_size: int
) -> Iterator[Shard]:
    """Yield each shard when it is full, so that only one for each bucket is held."""
    filling: dict[Bucket, Shard] = {}
    for row in cache.rows():
        bucket, size = Bucket.of(row), size_of(row)
        if empty_size + size > limit:
            raise UsageError(
                f"{row['source']}: needs a shard of {empty_size + size:,} bytes by itself, and "
                f"--shard_size is {limit:,}. Raise it."
            )
        shard = filling.setdefault(bucket, Shard(bucket, 0, empty_size))
        if shard.size + size > limit:
            yield shard
            shard = filling[bucket] = Shard(bucket, shard.number + 1, empty_size)
        shard.rows.append(row)
        shard.size += size
    yield from filling.values()
