"""The formats. Their modules import torch, so each is loaded on demand."""

from collections.abc import Collection, Iterator, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from latentprep.plan.kinds import Kind
    from latentprep.tools.export.mirror import Output, Place
    from latentprep.tools.export.needs import Job, Needs
    from latentprep.tools.export.options import ExportOptions
    from latentprep.tools.export.source import ExportSource

FORMATS = {
    "musubi": "musubi-tuner's cache and a dataset TOML, or the cache of your own TOML",
    "sd-scripts": "sd-scripts' .npz files, which it writes beside your pictures",
    "ltxv": "LTX-Video-Trainer's .precomputed folder",
    "ltx2": "the .precomputed folder of LTX-2's trainer, with sound, references and masks",
    "webdataset": "tar shards of one bucket each, with an index, for any model",
    "parquet": "FastVideo's columns, also for Hugging Face datasets",
}
SHARDED_FORMATS = ("webdataset", "parquet")
IN_PLACE_FORMATS = ("musubi", "sd-scripts")  # they can do without --to


class Format(Protocol):
    def needs(self, job: "Job") -> "Needs":
        """Say how --export must plan and encode, or refuse a job that `check` would refuse."""

    def kinds(self, folder: "ExportSource") -> Collection["Kind"]:
        """List the kinds of tensor that it carries. The export warns of the folder's others."""

    def check(self, folder: "ExportSource", options: "ExportOptions") -> None:
        """Refuse a folder that would train wrongly in this format."""

    def plan(self, folder: "ExportSource", options: "ExportOptions") -> Iterator["Output"]:
        """Yield every file of the export, the same on each call, without loading a latent."""

    def caveats(self, folder: "ExportSource", options: "ExportOptions") -> Iterator[str]:
        """Yield what the user must know before training on the export."""


class InPlaceFormat(Format, Protocol):
    """One whose `check` refuses --to needs no `plan`."""

    def places(self, folder: "ExportSource") -> Sequence["Place"]:
        """List the folders in which the user's own config has its cache, each with its plan."""


def load_format(name: str) -> Format:
    return cast(Format, import_module(f"{__package__}.formats.{name.replace('-', '_')}"))
