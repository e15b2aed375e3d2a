"""What the user asked for. Each field is the flag of the same name."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_SHARD_SIZE = 500_000_000


@dataclass(frozen=True, kw_only=True, slots=True)
class ExportOptions:
    folder: Path
    format: str
    to: Path
    shard_size: int = DEFAULT_SHARD_SIZE  # in bytes
