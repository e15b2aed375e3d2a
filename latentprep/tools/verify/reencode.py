"""Compute some latents again, from their sources and with diffusers' own encoder."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from latentprep.core.errors import Rejected, RunError
from latentprep.models.fast.check import TOLERANCES
from latentprep.models.hardware import choose_device
from latentprep.plan.kinds import CONTROL_LATENT, REFERENCE_LATENTS, VIDEO_LATENT
from latentprep.store.reader import FolderReader
from latentprep.store.schema import Row
from latentprep.tools.recorded import recorded_excerpt, recorded_model

logger = logging.getLogger(__name__)


def reencode(folder: FolderReader, rows: Sequence[Row], device: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the problem of each latent that comes out differently."""
    vae = recorded_model(folder).vae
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
        expected = encode([pixels_FHWC], len(pixels_FHWC))[0]["moments"].float()
        stored = folder.load(row, kind).float()
        done.add(row.id)
        errors.append(float((stored - expected).norm() / expected.norm()))
        if not errors[-1] <= tolerance:
            yield row.files[kind, ""], f"is {errors[-1]:.2g} off the stock encoder's result"
    if not errors:
        raise RunError(f"{folder.root}: no sample could be encoded again. Bring back its sources.")
    print(
        f"Encoded {len(done)} samples again. The largest relative error is {max(errors):.2g}, "
        f"and the limit {tolerance:g}."
    )
