"""The .precomputed folder of LTX-2's trainer: LTX-Video-Trainer's layout, with other contents."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import pad

from latentprep.core.errors import UsageError
from latentprep.plan.kinds import (
    AUDIO,
    AUDIO_LATENT,
    AUDIO_PROMPT_EMBED,
    HAS_AUDIO,
    PROMPT_EMBED,
    PROMPT_EXTRAS,
    VIDEO_LATENT,
    Kind,
)
from latentprep.store.schema import Row
from latentprep.tools.export.formats import ltxv
from latentprep.tools.export.mirror import Output
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.recipe import Recipe
from latentprep.tools.export.source import ExportSource, narrowed

_RECIPE = Recipe(trainer="LTX-2's trainer", max_tokens=1024, masked=True)


def kinds(folder: ExportSource) -> list[Kind]:
    return [VIDEO_LATENT, PROMPT_EMBED, PROMPT_EXTRAS, AUDIO_PROMPT_EMBED, AUDIO_LATENT, HAS_AUDIO]


def check(folder: ExportSource, options: ExportOptions) -> None:
    if folder.family != "ltx-2":
        raise UsageError(
            f"{folder.root}: holds latents of {folder.family}, and --format ltx2 is for LTX-2. "
            "Use another --format."
        )
    _RECIPE.check(folder)


def plan(folder: ExportSource, options: ExportOptions) -> Iterator[Output]:
    for row in folder.rows():
        parts = {"conditions": _conditions, "latents": _latents}
        if _has_track(folder, row):  # the trainer could not keep silence out of its loss
            parts = {"audio_latents": _sound, **parts}
        key = folder.key_of_row(row)
        for part, make in parts.items():
            yield Output(ltxv.path_of(row, part), key, partial(make, folder, row))


def caveats(folder: ExportSource, options: ExportOptions) -> Iterator[str]:
    yield from ltxv.caveats(folder, options)
    if count := sum(not _has_track(folder, row) for row in folder.rows()):
        yield f"{count} samples have no sound. The trainer skips them when it trains with audio."


def _has_track(folder: ExportSource, row: Row) -> bool:
    return bool(row.path(HAS_AUDIO) and folder.load(row, HAS_AUDIO))


def _latents(folder: ExportSource, row: Row) -> bytes:
    latent_CFHW = narrowed(folder.latent(row, VIDEO_LATENT), torch.bfloat16, row)
    assert row.metadata
    _, num_frames, height, width = latent_CFHW.shape
    fps = float(row.metadata.fps or (1 if row.is_still else folder.info.fps or 1))
    return ltxv.saved(
        latents=latent_CFHW, num_frames=num_frames, height=height, width=width, fps=fps
    )


def _sound(folder: ExportSource, row: Row) -> bytes:
    latent_CTM = folder.latent(row, AUDIO_LATENT)
    assert row.metadata
    assert row.metadata.num_audio_samples
    return ltxv.saved(
        latents=latent_CTM,
        num_time_steps=latent_CTM.shape[1],
        frequency_bins=latent_CTM.shape[2],
        duration=row.metadata.num_audio_samples / folder.description[AUDIO]["sample_rate"],
    )


def _conditions(folder: ExportSource, row: Row) -> bytes:
    """The trainer pads on the left. Before LTX-2.3, one embedding serves video and sound."""
    kinds = filter(row.path, (PROMPT_EMBED, AUDIO_PROMPT_EMBED))
    texts_SD = [narrowed(folder.load(row, k, padded=False), torch.bfloat16, row) for k in kinds]
    num_pads = _RECIPE.max_tokens - len(texts_SD[0])
    padded_SD = [pad(text_SD, (0, 0, num_pads, 0)) for text_SD in texts_SD]
    return ltxv.saved(
        video_prompt_embeds=padded_SD[0],
        audio_prompt_embeds=padded_SD[-1],
        prompt_attention_mask=(torch.arange(_RECIPE.max_tokens) >= num_pads).long(),
    )
