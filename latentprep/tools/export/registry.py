"""The formats. Their modules import torch, so each is loaded on demand."""

from collections.abc import Collection, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from latentprep.plan.kinds import Kind
    from latentprep.tools.export.mirror import Output
    from latentprep.tools.export.options import ExportOptions
    from latentprep.tools.export.source import ExportSource

FORMATS = {
    "musubi": "musubi-tuner's cache and dataset TOML, for HunyuanVideo, Wan and Qwen-Image",
    "ltxv": "LTX-Video-Trainer's .precomputed folder",
    "ltx2": "the .precomputed folder of LTX-2's trainer, with sound",
    "webdataset": "tar shards of one bucket each, with an index, for any model",
    "parquet": "FastVideo's columns, also for Hugging Face datasets",
}
SHARDED_FORMATS = ("webdataset", "parquet")


class Format(Protocol):
    def kinds(self, folder: "ExportSource") -> Collection["Kind"]:
        """List the kinds of tensor that it carries. The export warns of the folder's others."""

    def check(self, folder: "ExportSource", options: "ExportOptions") -> None:
        """Refuse a folder that would train wrongly in this format."""

    def plan(self, folder: "ExportSource", options: "ExportOptions") -> Iterator["Output"]:
        """Yield every file of the export, the same on each call, without loading a latent."""

    def caveats(self, folder: "ExportSource", options: "ExportOptions") -> Iterator[str]:
        """Yield what the user must know before training on the export."""


def load_format(name: str) -> Format:
    return cast(Format, import_module(f"{__package__}.formats.{name}"))
