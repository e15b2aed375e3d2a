"""Footage whose cuts and bars are known."""

import numpy as np
from PIL import Image


def scene(seed, height, width):
    """Blotches of several sizes, as a photograph has. No part of it is black."""
    rng, layers = np.random.default_rng(seed), []
    for cell in (48, 16, 6):
        coarse = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        layers.append(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return (1.6 * np.average(layers, axis=0, weights=(3, 2, 1)) - 70).clip(45, 255).astype(np.uint8)


def pan(seed, steps, height=72, width=128):
    """The camera moves to the right by so many pixels before each frame."""
    lefts = np.cumsum(steps)
    whole = scene(seed, height, width + lefts[-1])
    return np.stack([whole[:, left : left + width] for left in lefts])


def shots(*lengths, height=72, width=128, first_seed=0):
    """A slow pan over another scene for each length."""
    parts = (pan(seed, [1] * n, height, width) for seed, n in enumerate(lengths, first_seed))
    return np.concatenate(list(parts))


def boxed(frames, rows=0, columns=0):
    return np.pad(frames, ((0, 0), (rows, rows), (columns, columns), (0, 0)))


def lit(frames, gains):
    return (frames * np.reshape(gains, (-1, 1, 1, 1))).clip(0, 255).astype(np.uint8)
