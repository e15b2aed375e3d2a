"""Compute some latents again, from their sources and with diffusers' own encoder."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from latentprep.core.errors import Rejected, RunError
from latentprep.media.clips import read_clips
from latentprep.models.fast.check import TOLERANCES
from latentprep.models.hardware import choose_device
from latentprep.store.folder import OutputFolder
from latentprep.store.rows import Row
from latentprep.tools.recorded import recorded_clip, recorded_model, recorded_source

logger = logging.getLogger(__name__)


def reencode(folder: OutputFolder, rows: Sequence[Row], device: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the problem of each latent that comes out differently."""
    vae = recorded_model(folder).vae
    assert vae
    dtype = getattr(torch, vae.dtype)
    tolerance = TOLERANCES[torch.float16 if vae.tf32 else dtype]  # TF32 has its mantissa
    encode = replace(vae, stock=True).load(choose_device(device, 0), dtype)
    errors = []
    for row in rows:
        try:
            clip = recorded_clip(row)
            source = recorded_source(folder, row)
            ((_, pixels_FHWC),) = read_clips(source, [clip], row["origin"]["decoder"], threads=1)
        except Rejected as error:
            logger.warning("%s cannot be encoded again: %s", row["id"], error)
            continue
        expected = encode([pixels_FHWC], len(pixels_FHWC))[0]["moments"].float()
        stored = torch.load(folder.root / row["video_latent"], weights_only=True).float()
        errors.append(float((stored - expected).norm() / expected.norm()))
        if not errors[-1] <= tolerance:
            yield row["video_latent"], f"is {errors[-1]:.2g} off the stock encoder's result"
    if not errors:
        raise RunError(f"{folder.root}: no sample could be encoded again. Bring back its sources.")
    print(
        f"Encoded {len(errors)} samples again. The largest relative error is {max(errors):.2g}, "
        f"and the limit {tolerance:g}."
    )
