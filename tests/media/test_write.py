import ctypes
import platform
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from latentprep.media.write import mp4_bytes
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
