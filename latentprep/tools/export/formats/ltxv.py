"""LTX-Video-Trainer's .precomputed folder: two files of one name for each row."""

import io
import re
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import pad

from latentprep.core.errors import UsageError
from latentprep.store.rows import Row
from latentprep.tools.export.cache import Cache, narrowed
from latentprep.tools.export.mirror import Output
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.recipe import Recipe

_RECIPE = Recipe(trainer="LTX-Video-Trainer", max_tokens=256, masked=False)


def check(cache: Cache, options: ExportOptions) -> None:
    if cache.family != "ltx-video":
        raise UsageError(
            f"{cache.root}: holds latents of {cache.family}, and --format ltxv is for LTX-Video. "
            "Use another --format."
        )
    _RECIPE.check(cache)


def plan(cache: Cache, options: ExportOptions) -> Iterator[Output]:
    for row in cache.rows():
        # The trainer would look for the text of latent_x.pt in condition_x.pt.
        stem, key = re.sub("^latent_", "latent-", row["id"]), cache.key_of_row(row)
        for folder, make in (("conditions", _conditions), ("latents", _latents)):
            yield Output(f".precomputed/{folder}/{stem}.pt", key, partial(make, cache, row))


def caveats(cache: Cache, options: ExportOptions) -> Iterator[str]:
    yield from cache.census.left_out(repeats=True)
    if (count := len(cache.census.buckets)) > 1:
        yield f"There are {count} buckets, which this trainer mixes. Train with a batch size of 1."


def _latents(cache: Cache, row: Row) -> bytes:
    latent_CFHW = narrowed(cache.scaled(cache.sample(row)), torch.bfloat16, row)
    _, num_frames, height, width = latent_CFHW.shape
    return _saved(
        latents=latent_CFHW.flatten(1).T.contiguous(),  # [f * h * w, C]
        num_frames=num_frames,
        height=height,
        width=width,
        fps=float(row["metadata"]["fps"] or 1),
    )


def _conditions(cache: Cache, row: Row) -> bytes:
    embedding_SD = narrowed(cache.load(row["prompt_embed"]), torch.bfloat16, row)
    return _saved(
        prompt_embeds=pad(embedding_SD, (0, 0, 0, _RECIPE.max_tokens - len(embedding_SD))),
        prompt_attention_mask=torch.arange(_RECIPE.max_tokens) < len(embedding_SD),
    )


def _saved(**values: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(values, buffer)
    return buffer.getvalue()
