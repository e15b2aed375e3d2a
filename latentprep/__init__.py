"""Turn videos, images and captions into what a diffusion trainer reads.

The names in `__all__` and the command line are the public interface. Submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latentprep.data.datasets import (
        VideoDataset,
        VideoDatasetWithResizeAndRectangleCrop,
        VideoDatasetWithResizing,
    )
    from latentprep.data.sampler import BucketSampler
    from latentprep.training.loader import TrainingLoader

__version__ = "0.1.0"
__all__ = [
    "BucketSampler",
    "TrainingLoader",
    "VideoDataset",
    "VideoDatasetWithResizeAndRectangleCrop",
    "VideoDatasetWithResizing",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and the decode workers never pay for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = {"BucketSampler": "data.sampler", "TrainingLoader": "training.loader"}
    return getattr(import_module(f"latentprep.{modules.get(name, 'data.datasets')}"), name)
