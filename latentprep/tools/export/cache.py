"""An output folder as an export reads it: row by row, with each file checked."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from latentprep.core.errors import RunError, UsageError
from latentprep.core.hashing import Stamp, digest, stamp_of
from latentprep.core.marker import INFO_FILE
from latentprep.store.folder import MANIFEST_FILE, OutputFolder
from latentprep.store.rows import Row, named_files
from latentprep.tools.export.census import Census

# Raise this when the same cache gives other files, so that exports are redone.
EXPORT_VERSION = 1


class Cache:
    """Takes no lock, so the folder may be read-only, but notices a run that publishes meanwhile."""

    def __init__(self, root: Path) -> None:
        self.root, self._folder = root, OutputFolder.existing(root)
        self._stamps = self._current_stamps()
        self.info = self._folder.info()
        if not self.info.get("latents"):
            raise UsageError(
                f"{root}: has no latents to export. Run prepare_dataset.py into it, with "
                "--save_latents_and_embeddings."
            )
        self._folder.require_all_rows()
        self.family: str = self.info["model"]["family"]
        self.description = {name: self.info[name] for name in ("model", "latents", "text")}
        self._identity = digest(EXPORT_VERSION, self.description)
        self._shift, self._scale = (
            torch.tensor(self.info["latents"][name]).view(-1, 1, 1, 1)
            for name in ("shift", "scale")
        )
        self.census = Census()
        for row in self.rows():
            self.census.add(row)
        if not self.census.num_rows:
            raise RunError(f"{root}: has no sample to export. See its rejected.jsonl.")

    def rows(self) -> Iterator[Row]:
        self._check_unchanged()
        yield from self._folder.rows()
        self._check_unchanged()

    def key_of(self, content: object, paths: list[str]) -> str:
        """Return what changes whenever `content` does, or the model, or one of these files."""
        # A repaired file keeps its name. The change time is left out, as a new link moves it.
        return digest(self._identity, content, [self._stamp(path)[:2] for path in paths])

    def key_of_row(self, row: Row) -> str:
        return self.key_of(row, [path for _, _, path in tensor_files(row)])

    def size(self, path: str) -> int:
        return self._stamp(path)[0]

    def read(self, path: str) -> bytes:
        """Return a tensor file's bytes, checked against its own CRCs, which torch.load ignores."""
        try:
            data = (self.root / path).read_bytes()
            if member := zipfile.ZipFile(io.BytesIO(data)).testzip():
                raise zipfile.BadZipFile(f"{member} fails its checksum")
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise RunError(
                f"{self.root / path}: cannot be read ({error}). Delete it, run prepare_dataset.py "
                "again, and then export again."
            ) from error
        return data

    def load(self, path: str) -> Any:
        return torch.load(io.BytesIO(self.read(path)), map_location="cpu", weights_only=True)

    def mean(self, path: str) -> torch.Tensor:
        """Return a latent's raw mean, float32 [C, f, h, w]."""
        moments: torch.Tensor = self.load(path)
        return moments.chunk(2)[0].float()

    def sample(self, row: Row) -> torch.Tensor:
        """Return a raw draw, float32 [C, f, h, w], which is the same on each export of a row."""
        moments: torch.Tensor = self.load(row["video_latent"])
        mean, logvar = moments.float().chunk(2)
        generator = torch.Generator().manual_seed(int(digest(row["id"])[:15], 16))
        noise = torch.randn(mean.shape, generator=generator)
        return mean + (0.5 * logvar.clamp(-30, 20)).exp() * noise

    def scaled(self, raw_CFHW: torch.Tensor) -> torch.Tensor:
        """Return a latent as the denoiser takes it."""
        return (raw_CFHW - self._shift) * self._scale

    def _stamp(self, path: str) -> Stamp:
        try:
            return stamp_of(self.root / path)
        except FileNotFoundError as error:
            raise RunError(
                f"{self.root / path}: is missing. Run prepare_dataset.py again, then export again."
            ) from error

    def _current_stamps(self) -> list[Stamp]:
        return [self._stamp(name) for name in (MANIFEST_FILE, INFO_FILE)]

    def _check_unchanged(self) -> None:
        if self._current_stamps() != self._stamps:
            raise RunError(
                f"{self.root}: changed during the export. Export again when its run has finished."
            )


def tensor_files(row: Row) -> list[tuple[str, str, str]]:
    """Return the kind, variant and path of each of a row's tensor files."""
    return [file for file in named_files(row) if file[0] not in ("video", "image")]


def narrowed(tensor: torch.Tensor, dtype: torch.dtype, row: Row) -> torch.Tensor:
    """Cast a row's tensor to the trainer's dtype, whose range may be too small for it."""
    result = tensor.to(dtype)
    if not result.isfinite().all():
        raise RunError(
            f"{row['source']}: has values beyond the range of {dtype}, which this format stores. "
            "Check the model, or leave this input out."
        )
    return result
