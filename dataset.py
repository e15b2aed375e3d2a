"""What a trainer imports: the training loader, the video datasets and their sampler."""

from latentprep import (
    BucketSampler,
    TrainingLoader,
    VideoDataset,
    VideoDatasetWithResizeAndRectangleCrop,
    VideoDatasetWithResizing,
)

__all__ = [
    "BucketSampler",
    "TrainingLoader",
    "VideoDataset",
    "VideoDatasetWithResizeAndRectangleCrop",
    "VideoDatasetWithResizing",
]
