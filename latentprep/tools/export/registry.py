"""The formats. Their modules import torch, so each is loaded on demand."""

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from latentprep.tools.export.options import ExportOptions

if TYPE_CHECKING:
    from latentprep.tools.export.cache import Cache
    from latentprep.tools.export.mirror import Output

FORMATS = {
    "musubi": "musubi-tuner's cache and dataset TOML, for HunyuanVideo, Wan and Qwen-Image",
    "ltxv": "LTX-Video-Trainer's .precomputed folder",
    "webdataset": "tar shards of one bucket each, with an index, for any model",
    "parquet": "FastVideo's columns, also for Hugging Face datasets",
}
SHARDED_FORMATS = ("webdataset", "parquet")


class Format(Protocol):
    def check(self, cache: "Cache", options: ExportOptions) -> None:
        """Refuse a cache that would train wrongly in this format."""

    def plan(self, cache: "Cache", options: ExportOptions) -> Iterator["Output"]:
        """Yield every file of the export, the same on each call, without loading a tensor."""

    def caveats(self, cache: "Cache", options: ExportOptions) -> Iterator[str]:
        """Yield what the user must know before training on the export."""


def load_format(name: str) -> Format:
    return cast(Format, import_module(f"{__package__}.formats.{name}"))
