"""What a trainer imports: the video datasets and their sampler."""

from latentprep import (
    BucketSampler,
    VideoDataset,
    VideoDatasetWithResizeAndRectangleCrop,
    VideoDatasetWithResizing,
)

__all__ = [
    "BucketSampler",
    "VideoDataset",
    "VideoDatasetWithResizeAndRectangleCrop",
    "VideoDatasetWithResizing",
]
