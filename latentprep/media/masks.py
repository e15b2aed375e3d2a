"""Read a picture or a frame as a mask. Its levels are weights, so no colour profile applies."""

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from latentprep.media.color import rgba_of, tag_matrix
from latentprep.media.info import Plane, Resampling, Size
from latentprep.media.picture_color import to_eight_bits


def as_mask(image: Image.Image, plane: Plane) -> Image.Image:
    """Return one channel: the alpha, or else the brightest colour, seen over black."""
    red, green, blue, alpha = to_eight_bits(image).convert("RGBA").split()
    if plane == "alpha":
        return alpha
    return ImageChops.multiply(ImageChops.lighter(red, ImageChops.lighter(green, blue)), alpha)


def scaled_mask(
    size_hw: Size, resampling: Resampling, plane: Plane, frame: av.VideoFrame
) -> NDArray[np.uint8]:
    """Return uint8 [H, W, 1]."""
    mask = as_mask(Image.fromarray(rgba_of(tag_matrix(frame))), plane)
    return np.asarray(mask.resize(size_hw[::-1], Image.Resampling[resampling.upper()]))[..., None]
