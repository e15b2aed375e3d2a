"""The loader's arguments that decide which samples go into which batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from latentprep.core.errors import UsageError
from latentprep.loaders.training.checks import amount, one_of, whole
from latentprep.loaders.training.corpus import BatchGroup

BatchSize = int | Mapping[int, int] | None  # a mapping gives a size for each resolution


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """docs/training.md describes the fields. None leaves a setting to each row."""

    batch_size: BatchSize
    image_batch_size: BatchSize
    grad_accum_steps: int
    world_size: int
    seed: int
    leftovers: str
    subsample_ratio: float | None
    caption_dropout: float | None
    rating_dropout: float
    rating_dropout_epochs: int
    evaluation: bool

    def __post_init__(self) -> None:
        one_of("leftovers", self.leftovers, ("pad", "repeat", "drop"))
        checked: dict[str, object] = {
            "seed": whole("seed", self.seed, 0),
            "evaluation": bool(self.evaluation),
        }
        for name in ("grad_accum_steps", "world_size", "rating_dropout_epochs"):
            checked[name] = whole(name, getattr(self, name))
        for name in ("subsample_ratio", "caption_dropout", "rating_dropout"):
            if (value := getattr(self, name)) is not None:
                checked[name] = amount(name, value, 1)
        for name in ("batch_size", "image_batch_size"):
            checked[name] = _checked_size(name, getattr(self, name))
        if self.evaluation:  # each row counts once, even under the training loader's arguments
            checked["leftovers"] = "pad"
        vars(self).update(checked)  # as plain numbers, since some go into the state

    def global_batch_size(self, bucket: BatchGroup) -> int:
        frames, height, width = bucket.shape
        size = (frames == 1 and self.image_batch_size) or self.batch_size or bucket.batch_size or 1
        if isinstance(size, Mapping):
            size = size[min(size, key=lambda side: abs(side - math.sqrt(height * width)))]
        return size * self.grad_accum_steps * self.world_size


def _checked_size(name: str, size: BatchSize) -> BatchSize:
    if not isinstance(size, Mapping):
        return None if size is None else whole(name, size)
    if not size:
        raise UsageError(f"{name} is empty. Give sizes by resolution, as in {{512: 4, 1024: 1}}.")
    return {
        whole(f"A resolution in {name}", side): whole(f"{name}[{side}]", count)
        for side, count in size.items()
    }
