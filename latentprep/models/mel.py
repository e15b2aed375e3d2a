"""The spectrogram that LTX-2's audio VAE takes."""

from functools import partial

import numpy as np
import torch
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

_WINDOW_SAMPLES = 1024
_FLOOR = 1e-5


def log_mel(samples_BCT: torch.Tensor, rate: int, hop: int, num_bins: int) -> torch.Tensor:
    """Return the natural log of each mel band's magnitude, [B, C, T // hop + 1, num_bins]."""
    filters = mel_filter_bank(
        _WINDOW_SAMPLES // 2 + 1, num_bins, 0, rate / 2, rate, norm="slaney", mel_scale="slaney"
    )
    transform = partial(
        spectrogram,
        window=window_function(_WINDOW_SAMPLES, "hann"),
        frame_length=_WINDOW_SAMPLES,
        hop_length=hop,
        power=1,
        mel_filters=filters,
        mel_floor=_FLOOR,
        log_mel="log",
    )
    mel_BCMT = np.apply_along_axis(transform, 2, samples_BCT.numpy())
    return torch.from_numpy(mel_BCMT).transpose(2, 3)
