"""Load a sample's cached tensors by its stem, as cogvideox-factory's trainers do."""

import pickle
from pathlib import Path

import torch

from latentprep.errors import Rejected
from latentprep.plan.clip import Shape

_SPATIAL_STRIDE, _TEMPORAL_STRIDE = 8, 4


def load_cached(video_path: Path, folder: str, *, lazily: bool = False) -> torch.Tensor:
    """Load `<root>/<folder>/<stem>.pt` for `<root>/videos/<stem>.mp4`."""
    path = video_path.parent.parent / folder / f"{video_path.name.partition('.')[0]}.pt"
    try:
        tensor: torch.Tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except FileNotFoundError as error:
        flags = "--save_latents_and_embeddings"
        flags += " and --save_image_latents" if folder == "image_latents" else ""
        raise FileNotFoundError(
            f"{path}: no such file. load_tensors needs the output folder of a run with {flags}."
        ) from error
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise Rejected(
            f"{path}: cannot be loaded ({error}). Delete it and run prepare_dataset.py again."
        ) from error
    return tensor


def pixel_shape(moments_CFHW: torch.Tensor) -> Shape:
    """Return the frames, height and width that a CogVideoX latent decodes to."""
    _, frames, height, width = moments_CFHW.shape
    num_frames = (frames - 1) * _TEMPORAL_STRIDE + 1 if frames % 2 else frames * _TEMPORAL_STRIDE
    return num_frames, height * _SPATIAL_STRIDE, width * _SPATIAL_STRIDE
