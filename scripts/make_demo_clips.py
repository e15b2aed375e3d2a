"""Write a few captioned clips of a bouncing ball into the folder that the argument names."""

import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from latentprep.media.write import mp4_bytes

COLOURS = {"red": (220, 50, 50), "green": (50, 180, 80), "blue": (50, 90, 220)}
SHAPES = {"wide": (48, 96, 160), "tall": (12, 160, 96)}  # frames, height, width


def bouncing_ball(colour: tuple[int, int, int], shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    frames, height, width = shape
    time, y, x = np.ogrid[0 : 1 : frames * 1j, :height, :width]
    centre_y = height * (0.8 - 0.6 * np.abs(np.sin(2 * np.pi * time)))
    centre_x = width * (0.2 + 0.6 * time)
    inside = np.hypot(y - centre_y, x - centre_x) < 16
    return np.where(inside[..., None], colour, 235).astype(np.uint8)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for colour_name, colour in COLOURS.items():
        for shape_name, shape in SHAPES.items():
            path = folder / f"{colour_name}_{shape_name}.mp4"
            if not path.exists():
                path.with_suffix(".txt").write_text(f"A {colour_name} ball bounces to the right.\n")
                path.write_bytes(mp4_bytes(bouncing_ball(colour, shape), Fraction(24)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
