"""Turn rows into the tensors that a denoiser takes."""

from collections.abc import Sequence
from random import Random
from typing import Any

import torch

from latentprep.loaders.training.corpus import Batch, Draw
from latentprep.plan.kinds import KINDS, MIRRORED, Kind, tag_order
from latentprep.store.reader import FolderReader
from latentprep.store.schema import Row


def read_batch(draws: Sequence[Draw], *, samples: bool) -> Batch:
    """Stack each kind that the rows have under its `batch_key`. Without `samples`, take means."""
    choices = [_Choice(draw, samples) for draw in draws]
    batch: Batch = {}
    for kind in KINDS:
        if not kind.batch_key or not any(choice.row.path(kind) for choice in choices):
            continue
        values = [choice.load(kind) for choice in choices]
        if isinstance(kind.batch_key, str):
            key, stacked = kind.batch_key, torch.stack(values)
            batch[key] = [*batch.get(key, ()), stacked] if kind.is_listed else stacked
            continue
        for name, key in kind.batch_key.items():
            if name in values[0]:
                batch[key] = torch.stack([value[name] for value in values])
    batch["prompts"] = [choice.prompt for choice in choices]
    batch["metadata"] = [choice.metadata() for choice in choices]
    return batch


class _Choice:
    """A row, with the flip, the caption and the noise that one draw's seed gives it."""

    folder: FolderReader
    row: Row

    def __init__(self, draw: Draw, samples: bool) -> None:
        self.folder, self.row = draw.record
        row, rng = self.row, Random(draw.seed)
        self.is_mirrored = draw.augments and row.is_mirrored_too and rng.random() < row.flip_chance
        self.drops_caption = draw.drops_caption
        captions = {"": "" if draw.drops_caption else row.prompt}  # by variant
        if draw.augments and not draw.drops_caption:
            orders = enumerate(row.tag_orders, 1)
            captions |= {tag_order(n): caption for n, caption in orders if caption != row.prompt}
        self.order, self.prompt = list(captions.items())[int(rng.random() * len(captions))]
        self.generator = torch.Generator().manual_seed(draw.seed) if samples else None

    def load(self, kind: Kind) -> Any:
        if kind.reads_caption and self.drops_caption:
            return self.folder.load(None, kind)
        variant = (MIRRORED if self.is_mirrored else "") if kind.frames else self.order
        if kind.is_moments:
            return self.folder.latent(self.row, kind, self.generator, variant)
        return self.folder.load(self.row, kind, variant)

    def metadata(self) -> dict[str, Any]:
        row, origin = self.row, self.row.origin
        assert origin
        assert row.metadata
        fields = {"id": row.id, "source": row.source, "dataset": row.dataset}
        metadata: dict[str, Any] = fields | row.metadata.to_json()
        metadata |= {"columns": row.columns} if row.columns else {}
        metadata["flipped"] = origin.flip != self.is_mirrored
        if self.is_mirrored and "crop_top_left" in metadata:
            top, left = metadata["crop_top_left"]
            metadata["crop_top_left"] = [top, origin.resized_hw[1] - row.metadata.width - left]
        return metadata
