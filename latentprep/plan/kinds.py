"""The table of the kinds of file that a row can have.

Keys, paths, row fields, the disk estimate, verify and batches are all loops over this table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentprep.media.clips import Clip, Shape
from latentprep.media.write import mp4_bytes, png_bytes

TEXT, VAE, IMAGE_ENCODER = "text", "vae", "image_encoder"  # names in a model's encoders
MIRRORED = "mirrored"  # the variant of a kind that is made from pixels

Description = Mapping[str, Any]  # what an encoder says of itself, as in dataset_info.json
Extents = tuple[int | range, ...]  # the length of each axis, or the lengths that it may have
ANY_LENGTH = range(1, 2**31)


def tag_order(number: int) -> str:
    """Name a variant of a kind that is made from a caption. Number 0 is the caption itself."""
    return f"tags_{number}" if number else ""


@dataclass(frozen=True)
class Caption:
    """The encoder gets a `Prompt`."""


@dataclass(frozen=True)
class Frames:
    """The encoder gets the clip as sRGB, uint8 [F, H, W, 3]."""

    def of(self, clip: Clip) -> Clip:
        return clip

    def length(self, num_frames: int, encoder: Description) -> int:
        """Count the frames that the encoder sees, for a clip of `num_frames`."""
        return num_frames


@dataclass(frozen=True)
class FirstFrame(Frames):
    """The encoder gets the clip's first frame, [1, H, W, 3]. Some VAEs add grey frames to it."""

    def of(self, clip: Clip) -> Clip:
        return clip.first_frame()

    def length(self, num_frames: int, encoder: Description) -> int:
        return num_frames if encoder.get("first_frame") == "grey clip" else 1


@dataclass(frozen=True, kw_only=True)
class MediaFormat:
    """How pixels are saved for people to look at. This needs no model."""

    suffix: str
    identity: Callable[[Fraction], str]  # from the frame rate
    write: Callable[[NDArray[np.uint8], Fraction], bytes]
    bytes_per_pixel: float  # typical; it depends on the content


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """What a run was asked to save, with everything outside the sample that shapes it."""

    encoders: Mapping[str, Description] = field(default_factory=dict)
    flags: frozenset[str] = field(default=frozenset(), repr=False)  # those given, of `FLAGS`
    saves_media: bool = False
    image_template: bool = False
    # Names the faults of earlier releases that spoilt a caption's text. They enter its key.
    text_corrections: Callable[[str], list[str]] = field(default=lambda _: [], repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Kind:
    name: str  # its field in a row
    folder: str
    inputs: tuple[Caption | Frames, ...]  # of several, the encoder gets a tuple in this order
    encoder: str = ""  # its name in the model; a kind of media has none
    media: MediaFormat | None = None
    output: str | None = None  # which of the encoder's results it is, if there are several
    flag: str | None = None  # makes it optional, and is a key of `FLAGS`
    only_if: Callable[[Outputs, bool], bool] = lambda _outputs, _is_still: True
    # From the encoder's description and the frames that it sees. None is for a dict of tensors.
    shape: Callable[[Description, Shape], Extents] | None = None
    batch_key: str | Mapping[str, str] | None = None  # a dict of tensors has one for each
    is_moments: bool = False  # a mean and a log-variance, to sample and scale

    def __post_init__(self) -> None:
        if not self.folder.isidentifier():  # the index takes no other path for ours
            raise ValueError(f"{self.name}: its folder must be letters, digits and _ alone.")
        if not (self.media or self.shape or self.output):  # two such kinds would share their keys
            raise ValueError(f"{self.name}: a dict of tensors needs an `output` to name it.")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return kind_named, (self.name,)

    @property
    def suffix(self) -> str:
        return self.media.suffix if self.media else ".pt"

    @property
    def frames(self) -> Frames | None:
        return next((one for one in self.inputs if isinstance(one, Frames)), None)

    @property
    def reads_caption(self) -> bool:
        return Caption() in self.inputs

    def is_wanted(self, outputs: Outputs, is_still: bool) -> bool:
        can_be_made = bool(self.media) or self.encoder in outputs.encoders
        is_asked_for = self.flag is None or self.flag in outputs.flags
        return can_be_made and is_asked_for and self.only_if(outputs, is_still)

    def extents(self, encoder: Description, clip: Shape) -> Extents | None:
        """Return the shape of the stored tensor, for a row whose clip has the shape `clip`."""
        num_frames, height, width = clip
        length = self.frames.length(num_frames, encoder) if self.frames else num_frames
        return self.shape(encoder, (length, height, width)) if self.shape else None


def _latent_shape(vae: Description, clip: Shape) -> Extents:
    (num_frames, height, width), stride = clip, vae["spatial_stride"]
    length = (num_frames - 1) // vae["temporal_stride"] + 1
    return 2 * vae["channels"], length, height // stride, width // stride


def _embedding_shape(text: Description, _clip: Shape) -> Extents:
    most = text.get("leading_rows", 0) + text["max_tokens"]
    return most if text["padding_stored"] else range(most + 1), text["width"]


_FIRST_FRAMES = "save_image_latents"
# The command line's switches for optional kinds, with their help.
FLAGS = {_FIRST_FRAMES: "also save each first frame as a PNG, and its latent"}

PROMPT_EMBED = Kind(
    name="prompt_embed",
    folder="prompt_embeds",
    inputs=(Caption(),),
    encoder=TEXT,
    output="prompt_embed",
    shape=_embedding_shape,
    batch_key="prompt_embeds",
)
PROMPT_EXTRAS = Kind(
    name="prompt_extras",
    folder="prompt_extras",
    inputs=(Caption(),),
    encoder=TEXT,
    output="prompt_extras",
    only_if=lambda outputs, _: outputs.encoders[TEXT]["has_extras"],
    batch_key={
        "attention_mask": "prompt_attention_mask",
        "pooled": "pooled_prompt_embeds",
        "t5_input_ids": "t5_input_ids",
        "t5_attention_mask": "t5_attention_mask",
    },
)
VIDEO_LATENT = Kind(
    name="video_latent",
    folder="video_latents",
    inputs=(Frames(),),
    encoder=VAE,
    shape=_latent_shape,
    batch_key="latents",
    is_moments=True,
)
IMAGE_LATENT = Kind(
    name="image_latent",
    folder="image_latents",
    inputs=(FirstFrame(),),
    encoder=VAE,
    flag=_FIRST_FRAMES,
    shape=_latent_shape,
    batch_key="image_latents",
    is_moments=True,
)
IMAGE_EMBED = Kind(
    name="image_embed",
    folder="image_embeds",
    inputs=(FirstFrame(),),
    encoder=IMAGE_ENCODER,
    flag=_FIRST_FRAMES,
    shape=lambda encoder, _: tuple(encoder.get("shape", (ANY_LENGTH, ANY_LENGTH))),
    batch_key="image_embeds",
)
VIDEO = Kind(
    name="video",
    folder="videos",
    inputs=(Frames(),),
    media=MediaFormat(
        suffix=".mp4",
        identity="mp4 at {}".format,
        write=lambda pixels_FHWC, fps: mp4_bytes(pixels_FHWC, fps),
        bytes_per_pixel=0.05,
    ),
    only_if=lambda outputs, is_still: outputs.saves_media and not is_still,
)
IMAGE = Kind(
    name="image",
    folder="images",
    inputs=(FirstFrame(),),
    media=MediaFormat(
        suffix=".png",
        identity=lambda _: "png",
        write=lambda pixels_FHWC, _: png_bytes(pixels_FHWC[0]),
        bytes_per_pixel=1.5,
    ),
    only_if=lambda outputs, is_still: (
        _FIRST_FRAMES in outputs.flags or (outputs.saves_media and is_still)
    ),
)

# A loader draws its noise in this order, so add to the end.
KINDS = [PROMPT_EMBED, PROMPT_EXTRAS, VIDEO_LATENT, IMAGE_LATENT, IMAGE_EMBED, VIDEO, IMAGE]


def kind_named(name: str) -> Kind:
    return next(kind for kind in KINDS if kind.name == name)
