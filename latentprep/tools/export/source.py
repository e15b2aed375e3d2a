"""The output folder that an export reads."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from latentprep.core.errors import RunError, UsageError
from latentprep.core.hashing import Stamp, digest, stamp_of
from latentprep.core.marker import INFO_FILE
from latentprep.media.clips import Shape
from latentprep.plan.kinds import AUDIO, Kind
from latentprep.plan.variants import NO_CAPTION
from latentprep.store.checked import blaming
from latentprep.store.reader import MANIFEST_FILE, FolderReader
from latentprep.store.schema import Row

# Raise this when the same folder gives other files, so that exports are redone.
EXPORT_VERSION = 1


@dataclass
class Inventory:
    """A summary of all rows, so that a format can refuse or warn before anything is written."""

    num_rows: int = 0
    buckets: set[Shape] = field(default_factory=set)
    kinds: set[Kind] = field(default_factory=set)  # of tensors
    repeats: set[float] = field(default_factory=set)
    datasets: set[str | None] = field(default_factory=set)
    column_types: dict[str, set[type]] = field(default_factory=dict)  # of the kept columns
    longest_caption: int = 0  # in tokens, before truncation
    has_stills: bool = False
    has_variants: bool = False
    has_loss_weights: bool = False

    def add(self, row: Row) -> None:
        self.num_rows += 1
        self.buckets.add(row.clip.shape)
        self.kinds.update(kind for kind, _ in row.files if not kind.media)
        self.repeats.add(row.training.get("repeats", 1))
        self.longest_caption = max(self.longest_caption, row.prompt_tokens or 0)
        self.datasets.add(row.dataset)
        for name, value in row.columns.items():
            self.column_types.setdefault(name, set()).add(type(value))
        self.has_loss_weights |= row.training.get("loss_scale", 1) != 1
        self.has_stills |= row.is_still
        self.has_variants |= any(variant not in ("", NO_CAPTION) for _, variant in row.files)

    def left_out(self, *, repeats: bool, columns: bool = True) -> Iterator[str]:
        """Yield warnings for a format that has no place for variants, `repeats` or `columns`."""
        if self.has_variants:
            yield (
                "Tag orders and mirrored latents are left out, as are alternative captions, since "
                "this format has no variants."
            )
        if repeats and self.repeats != {1}:
            yield "Each sample is exported once, since this format has no repeats."
        if self.has_loss_weights:
            yield "Loss weights are left out, since this format has none."
        if columns and self.column_types:
            yield "The kept columns are left out. The formats webdataset and parquet carry them."


class ExportSource(FolderReader):
    """Takes no lock, so the folder may be read-only. It raises if a run replaces the manifest."""

    def __init__(self, root: Path, dataset: str | None = None) -> None:
        self._dataset = dataset
        self._stamps = _manifest_stamps(FolderReader.finished(root).root)
        super().__init__(root)
        model, latents = self.info.model, self.info.latents
        if not (model and latents):
            raise UsageError(
                f"{root}: has no latents to export. Run prepare_dataset.py into it, with "
                "--save_latents_and_embeddings."
            )
        self.require_all_rows()
        self.family = model["family"]
        # Exports repeat these sections as they were recorded, without the reader's defaults.
        recorded = json.loads((root / INFO_FILE).read_bytes())
        self.description = {name: recorded[name] for name in ("model", "latents", "text")}
        if AUDIO in self.info.encoders:
            self.description[AUDIO] = recorded["encoders"][AUDIO]
        # Earlier releases did not record these fields, and an upgrade must not redo an export.
        later = ("samples_first_frame", "decodes_even_lengths")
        keyed = {name: value for name, value in latents.items() if name not in later}
        self._identity = digest(EXPORT_VERSION, self.description | {"latents": keyed})
        self.inventory = Inventory()
        for row in self.rows():
            self.inventory.add(row)
        if dataset and not self.inventory.num_rows:
            names = ", ".join(sorted({repr(row.dataset) for row in super().rows()}))
            raise UsageError(f"{root}: has no set {dataset!r}, but {names}. Correct --dataset.")
        if not self.inventory.num_rows:
            raise RunError(f"{root}: has no sample to export. See its rejected.jsonl.")

    def rows(self) -> Iterator[Row]:
        self._check_unchanged()
        yield from (row for row in super().rows() if self._dataset in (None, row.dataset))
        self._check_unchanged()

    def key_of(self, content: object, paths: list[str]) -> str:
        """Return a key that changes with `content`, the model, or any of these files."""
        # A repaired file keeps its name, so sizes and modification times count too.
        return digest(self._identity, content, [self._stamp(path)[:2] for path in paths])

    def key_of_row(self, row: Row) -> str:
        return self.key_of(row.to_json(), list(tensor_files(row).values()))

    def size(self, path: str) -> int:
        return self._stamp(path)[0]

    def _stamp(self, path: str) -> Stamp:
        with blaming(self.root / path):
            return stamp_of(self.root / path)

    def _check_unchanged(self) -> None:
        if _manifest_stamps(self.root) != self._stamps:
            raise RunError(
                f"{self.root}: changed during the export. Export again when its run has finished."
            )


def tensor_files(row: Row) -> dict[tuple[Kind, str], str]:
    """Return a row's tensor files by variant, each in the order of the fields in data.jsonl."""
    variants, fields = [variant for _, variant in row.files], list(row.to_json())
    order = sorted(row.files, key=lambda f: (variants.index(f[1]), fields.index(f[0].name)))
    return {(kind, variant): row.files[kind, variant] for kind, variant in order if not kind.media}


def generator_of(row: Row) -> torch.Generator:
    """Seed a latent's noise, so that each export of a row gets the same sample."""
    return torch.Generator().manual_seed(int(digest(row.id)[:15], 16))


def narrowed(tensor: torch.Tensor, dtype: torch.dtype, row: Row) -> torch.Tensor:
    """Cast a row's tensor to the trainer's dtype, whose range may be too small for it."""
    result = tensor.to(dtype)
    if not result.isfinite().all():
        raise RunError(
            f"{row.source}: has values beyond the range of {dtype}, which this format stores. "
            "Check the model, or leave this input out."
        )
    return result


def _manifest_stamps(root: Path) -> list[Stamp | None]:
    paths = root / MANIFEST_FILE, root / INFO_FILE
    return [stamp_of(path) if path.exists() else None for path in paths]
