"""Compute some latents again, from their sources and with diffusers' own encoder."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from latentprep.core.errors import Rejected, RunError
from latentprep.models.encoder import Encoder
from latentprep.models.fast.check import TOLERANCES
from latentprep.models.hardware import choose_device
from latentprep.plan.kinds import (
    AUDIO,
    AUDIO_LATENT,
    CONTROL_LATENT,
    HAS_AUDIO,
    REFERENCE_LATENTS,
    VIDEO_LATENT,
)
from latentprep.store.reader import FolderReader
from latentprep.store.schema import Row
from latentprep.tools.recorded import recorded_excerpt, recorded_model, recorded_sound

logger = logging.getLogger(__name__)


def reencode(folder: FolderReader, rows: Sequence[Row], device: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the problem of each latent that comes out differently."""
    model = recorded_model(folder)
    vae = model.vae
    assert vae
    dtype = getattr(torch, vae.dtype)
    tolerance = TOLERANCES[torch.float16 if vae.tf32 else dtype]  # TF32 is as precise as float16
    encode = replace(vae, stock=True).load(choose_device(device, 0), dtype)
    errors, done = [], set()
    kinds = VIDEO_LATENT, CONTROL_LATENT, *REFERENCE_LATENTS
    for row, kind in ((row, kind) for row in rows for kind in kinds if row.path(kind)):
        try:
            pixels_FHWC = recorded_excerpt(folder, row.partner_of(kind) or row).read()
        except Rejected as error:
            logger.warning("%s cannot be encoded again: %s", row.id, error)
            continue
        expected = encode([pixels_FHWC], len(pixels_FHWC))[0]["moments"]
        done.add(row.id)
        errors.append(_error_of(folder.load(row, kind), expected))
        if not errors[-1] <= tolerance:
            yield row.files[kind, ""], f"is {errors[-1]:.2g} off the stock encoder's result"
    if not errors:
        raise RunError(f"{folder.root}: no sample could be encoded again. Bring back its sources.")
    print(
        f"Encoded {len(done)} samples again. The largest relative error is {max(errors):.2g}, "
        f"and the limit {tolerance:g}."
    )
    if audio := model.optional_encoders.get(AUDIO):
        del encode  # one network at a time
        yield from _reencode_sound(folder, [row for row in rows if row.id in done], audio, device)


def _reencode_sound(
    folder: FolderReader, rows: Sequence[Row], audio: Encoder, device: str
) -> Iterator[tuple[str, str]]:
    encode, errors = audio.load(choose_device(device, 0), torch.float32), []
    for row in rows:
        try:
            (expected,) = encode([recorded_sound(folder, row)])
        except Rejected as error:
            logger.warning("The sound of %s cannot be encoded again: %s", row.id, error)
            continue
        errors.append(_error_of(folder.load(row, AUDIO_LATENT), expected[AUDIO_LATENT.name]))
        if not errors[-1] <= TOLERANCES[torch.float32]:
            yield row.files[AUDIO_LATENT, ""], f"is {errors[-1]:.2g} off its source's sound"
        if folder.load(row, HAS_AUDIO) != expected[HAS_AUDIO.name]:
            yield row.files[HAS_AUDIO, ""], "is wrong about whether a track plays"
    if errors:
        print(
            f"Encoded {len(errors)} sounds again. The largest relative error is {max(errors):.2g}."
        )


def _error_of(stored: torch.Tensor, expected: torch.Tensor) -> float:
    return float((stored.float() - expected.float()).norm() / expected.float().norm())
