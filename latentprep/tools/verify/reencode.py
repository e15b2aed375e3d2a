"""Compute some latents again, from their sources and with diffusers' own encoder."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from latentprep.core.errors import Rejected, RunError
from latentprep.media.clips import read_clips
from latentprep.models.fast.check import TOLERANCES
from latentprep.models.hardware import choose_device
from latentprep.plan.kinds import VIDEO_LATENT
from latentprep.store.reader import FolderReader
from latentprep.store.schema import Row
from latentprep.tools.recorded import recorded_model, recorded_source

logger = logging.getLogger(__name__)


def reencode(folder: FolderReader, rows: Sequence[Row], device: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the problem of each latent that comes out differently."""
    vae = recorded_model(folder).vae
    assert vae
    dtype = getattr(torch, vae.dtype)
    tolerance = TOLERANCES[torch.float16 if vae.tf32 else dtype]  # TF32 is as precise as float16
    encode = replace(vae, stock=True).load(choose_device(device, 0), dtype)
    errors = []
    for row in rows:
        assert row.origin
        try:
            source = recorded_source(folder, row)
            ((_, pixels_FHWC),) = read_clips(source, [row.clip], row.origin.decoder, threads=1)
        except Rejected as error:
            logger.warning("%s cannot be encoded again: %s", row.id, error)
            continue
        expected = encode([pixels_FHWC], len(pixels_FHWC))[0]["moments"].float()
        stored = folder.load(row, VIDEO_LATENT).float()
        errors.append(float((stored - expected).norm() / expected.norm()))
        if not errors[-1] <= tolerance:
            yield row.files[VIDEO_LATENT, ""], f"is {errors[-1]:.2g} off the stock encoder's result"
    if not errors:
        raise RunError(f"{folder.root}: no sample could be encoded again. Bring back its sources.")
    print(
        f"Encoded {len(errors)} samples again. The largest relative error is {max(errors):.2g}, "
        f"and the limit {tolerance:g}."
    )
