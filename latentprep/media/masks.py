"""Read a picture or a frame as a mask. Its levels are weights, so no colour profile applies."""

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from latentprep.core.errors import Reason, Rejected
from latentprep.media.color import rgba_of, tag_matrix
from latentprep.media.info import Plane, Resampling, Size
from latentprep.media.picture_color import to_eight_bits


def as_mask(image: Image.Image, plane: Plane) -> Image.Image:
    """Return one channel: the alpha, or else the brightest colour, seen over black."""
    red, green, blue, alpha = to_eight_bits(image).convert("RGBA").split()
    if plane == "alpha":
        return alpha
    return ImageChops.multiply(ImageChops.lighter(red, ImageChops.lighter(green, blue)), alpha)


def check_painted(image: Image.Image) -> None:
    """Refuse a picture that holds a shape, but would give a mask that trains nothing."""
    levels_HWC = np.asarray(to_eight_bits(image).convert("RGBA"))
    brightest, alpha_HW = levels_HWC[..., :3].max(), levels_HWC[..., 3]
    if brightest == 1:
        message = "has only the levels 0 and 1, which are both black. Multiply it by 255."
        raise Rejected(message, Reason.UNSUPPORTED)
    if brightest == 0 and alpha_HW.min() < alpha_HW.max():
        message = "is black, with its shape in its alpha. Paint what is trained in white."
        raise Rejected(message, Reason.UNSUPPORTED)


def scaled_mask(
    size_hw: Size, resampling: Resampling, plane: Plane, frame: av.VideoFrame
) -> NDArray[np.uint8]:
    """Return uint8 [H, W, 1]."""
    mask = as_mask(Image.fromarray(rgba_of(tag_matrix(frame))), plane)
    return np.asarray(mask.resize(size_hw[::-1], Image.Resampling[resampling.upper()]))[..., None]
