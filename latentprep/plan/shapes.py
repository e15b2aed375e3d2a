"""The shapes of stored tensors, from their encoders' descriptions."""

from latentprep.media.clips import Shape
from latentprep.plan.inputs import Description

SEEN_PICTURES = "pictures"  # in the description of a text encoder that sees the references

Extents = tuple[int | range, ...]  # the length of each axis, or the lengths that it may have
ANY_LENGTH = range(1, 2**31)


def frames_in_each_latent(num_frames: int, vae: Description) -> list[int]:
    """Return the sizes of the VAE's groups of frames. A chunk's first takes what is left over."""
    stride, chunk = vae["temporal_stride"], vae.get("chunk_frames", num_frames)
    sizes = []
    for start in range(0, num_frames, chunk):
        num_whole, rest = divmod(min(chunk, num_frames - start) - 1, stride)
        sizes += [rest + 1, *[stride] * num_whole]
    return sizes


def latent_size(vae: Description, clip: Shape) -> Shape:
    (num_frames, height, width), stride = clip, vae["spatial_stride"]
    return len(frames_in_each_latent(num_frames, vae)), height // stride, width // stride


def latent_shape(vae: Description, clip: Shape) -> Extents:
    return 2 * vae["channels"], *latent_size(vae, clip)


def embedding_shape(text: Description, _clip: Shape) -> Extents:
    if SEEN_PICTURES in text:  # their rows come on top of `max_tokens`
        return ANY_LENGTH, text["width"]
    most = text.get("leading_rows", 0) + text["max_tokens"]
    return most if text["padding_stored"] else range(most + 1), text["width"]


def audio_embedding_shape(text: Description, clip: Shape) -> Extents:
    return embedding_shape(text, clip)[0], text["audio_width"]


def audio_latent_shape(audio: Description, num_samples: int) -> tuple[int, ...]:
    """The length is rounded as the pipelines round it."""
    length = max(1, round(num_samples / audio["sample_rate"] * audio["latents_per_second"]))
    return tuple(side or length for side in audio["shape"])
