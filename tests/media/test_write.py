import ctypes
import io
import platform
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from latentprep.media.write import mp4_bytes, png_bytes
from tests.support.known_media import noise

M_PERTURB = -6  # has malloc fill its blocks with a chosen byte


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs mallopt")
def test_an_mp4_does_not_depend_on_what_was_in_memory():
    picture_HWC = np.asarray(Image.fromarray(noise(0)[0]).resize((480, 320)))
    pan_FHWC = np.stack([picture_HWC[n : n + 240, 2 * n : 2 * n + 360] for n in range(9)])
    mallopt, files = ctypes.CDLL(None).mallopt, set()

    try:
        for filling in range(1, 256, 12):
            mallopt(M_PERTURB, filling)
            files.add(mp4_bytes(pan_FHWC, Fraction(8)))
    finally:
        mallopt(M_PERTURB, 0)

    assert len(files) == 1


@pytest.mark.parametrize("step", [1, -1])
def test_a_png_holds_exactly_its_pixels(step):
    pixels_HWC = noise(0, 1, 33, 47)[0][:, ::step]

    with Image.open(io.BytesIO(png_bytes(pixels_HWC))) as image:
        assert (image.format, image.mode) == ("PNG", "RGB")
        assert np.array_equal(image, pixels_HWC)


def test_an_mp4_keeps_every_frame_and_its_grain():
    shades_FHW = np.linspace(40, 200, 128) + np.random.default_rng(0).normal(0, 4, (17, 96, 128))
    pixels_FHWC = shades_FHW.astype(np.uint8)[..., None].repeat(3, axis=-1)

    with av.open(io.BytesIO(mp4_bytes(pixels_FHWC, Fraction(8)))) as file:
        read_FHWC = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])

    assert read_FHWC.shape == pixels_FHWC.shape
    assert (read_FHWC - pixels_FHWC.astype(float)).std() < 2.5  # smoothing it away would give 4
