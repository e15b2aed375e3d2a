"""The rows of one or more output folders."""

import hashlib
import logging
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.core.hashing import digest
from latentprep.loaders.training.cache_reader import CachedRow, CacheReader, Fields
from latentprep.loaders.training.checks import amount, one_of
from latentprep.loaders.training.corpus import Corpus, Table, check_dataset
from latentprep.loaders.training.manifest import Manifest
from latentprep.store.folder import MANIFEST_FILE, OutputFolder

logger = logging.getLogger(__name__)

Folder = str | os.PathLike[str]
Folders = Folder | Sequence[Folder] | Mapping[str, float] | Mapping[Path, float]


class Cache(Corpus):
    def __init__(self, folders: Folders, dataset: str | None, latents: str) -> None:
        one_of("latents", latents, ("sample", "mean"))
        roots, weights = zip(*_weighted(folders), strict=True)
        infos = list(map(_read_info, roots))
        self._manifests = [Manifest(root / MANIFEST_FILE) for root in roots]
        self.table = Table(row for manifest in self._manifests for row in manifest.scan(dataset))
        where = ", ".join(map(str, roots))
        check_dataset(dataset, (name for m in self._manifests for name in m.datasets), where)
        if not len(self.table):
            raise UsageError(f"{where}: has no sample. Its rejected.jsonl says why.")

        for manifest in self._manifests:
            if dataset is None and len(manifest.datasets) > 1:  # one may be meant for evaluation
                names = ", ".join(sorted(map(repr, manifest.datasets)))
                logger.warning("%s: serving all of %s. dataset= selects one.", manifest.path, names)

        self._starts = [0, *accumulate(map(len, self._manifests))]
        for start, end, weight in zip(self._starts, self._starts[1:], weights, strict=False):
            self.table.columns["repeats"][start:end] *= weight
        self._empty_captions = [
            {"prompt": "", **{k: info.get(f"empty_{k}") for k in ("prompt_embed", "prompt_extras")}}
            for info in infos
        ]
        used = [(m, info) for m, info in zip(self._manifests, infos, strict=True) if len(m)]
        _check_alike({manifest.path.parent: _model_of(manifest, info) for manifest, info in used})
        self.read = CacheReader(used[0][1], samples=latents == "sample")
        rows = [hashlib.sha256(manifest.checksums).hexdigest() for manifest in self._manifests]
        self.identity = {"data": digest(rows, weights)[:16], "latents": latents}

    def record(self, index: int, seed: int) -> CachedRow:
        number = bisect_right(self._starts, index) - 1
        manifest = self._manifests[number]
        row = manifest.row(index - self._starts[number])
        return CachedRow(manifest.path.parent, row, self._empty_captions[number])


def _weighted(folders: Folders) -> list[tuple[Path, float]]:
    if isinstance(folders, str | os.PathLike):
        folders = [folders]
    pairs = folders.items() if isinstance(folders, Mapping) else [(one, 1) for one in folders]
    if not pairs:
        raise UsageError("No folder is given. Give the --output_dir of a run.")
    # Absolute, since a trainer may change its working directory.
    weighted = [(Path(one).absolute(), amount(f"The weight of {one}", w)) for one, w in pairs]
    ((root, count),) = Counter(root.resolve() for root, _ in weighted).most_common(1)
    if count > 1:
        raise UsageError(f"{root}: is given {count} times. Give it once, with a weight if need be.")
    return weighted


def _read_info(root: Path) -> Fields:
    folder = OutputFolder.existing(root)
    folder.require_all_rows()
    info = folder.info()
    if not info.get("latents") or not info.get("text"):
        raise UsageError(
            f"{root}: has no latents. Run prepare_dataset.py on it with "
            "--save_latents_and_embeddings, or use TrainingLoader.from_sources."
        )
    return info


def _model_of(manifest: Manifest, info: Fields) -> Fields:
    row = manifest.row(0)
    return {
        "VAE, or its dtype or tiling": info["latents"]["identity"],
        "text encoder, or its dtype or recipe": info["text"]["identity"],
        "first frames": [bool(row.get(field)) for field in ("image_latent", "image_embed")],
    }


def _check_alike(models: Mapping[Path, Fields]) -> None:
    (first, expected), *others = models.items()
    for root, model in others:
        for part, value in model.items():
            if value != expected[part]:
                raise UsageError(
                    f"{root}: differs from {first} in its {part}, so their samples cannot share "
                    "a batch. Prepare both with the same model and flags."
                )
