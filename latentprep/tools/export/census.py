"""What a cache's rows have between them, which a format looks at before it plans."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from latentprep.store.rows import Row


class Bucket(NamedTuple):
    width: int
    height: int
    num_frames: int

    @classmethod
    def of(cls, row: Row) -> "Bucket":
        return cls(*(row["metadata"][name] for name in cls._fields))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.num_frames}"


@dataclass
class Census:
    """What the rows have between them."""

    num_rows: int = 0
    buckets: set[Bucket] = field(default_factory=set)
    repeats: set[float] = field(default_factory=set)
    longest_caption: int = 0  # in tokens, before truncation
    has_stills: bool = False
    has_variants: bool = False

    def add(self, row: Row) -> None:
        self.num_rows += 1
        self.buckets.add(Bucket.of(row))
        self.repeats.add(row["training"].get("repeats", 1))
        self.longest_caption = max(self.longest_caption, row["prompt_tokens"])
        self.has_stills |= is_still(row)
        self.has_variants |= any(row["variants"].values())

    def left_out(self, *, repeats: bool) -> Iterator[str]:
        """Yield warnings for a format that has no place for variants, or for `repeats` either."""
        if self.has_variants:
            yield "Tag orders and mirrored latents are left out, since this format has no variants."
        if repeats and self.repeats != {1}:
            yield "Each sample is exported once, since this format has no repeats."


def is_still(row: Row) -> bool:
    return bool(row["origin"]["kind"] == "still")
