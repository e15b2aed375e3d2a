"""How one input becomes samples. A setting comes from a flag, else a config, else the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

from latentprep.media.info import DecoderChoice, Size
from latentprep.plan.geometry import Geometry
from latentprep.sources.item import SettingPairs

SIZE_BUCKETS = (256, 320, 384, 480, 512, 576, 720, 768, 960, 1024, 1280, 1536)
CLIP_MODES = ("stride", "head", "middle", "chunk", "slide", "uniform", "full", "cover")

SizeRule = Literal["keep", "grid", "aspect", "listed", "musubi", "everydream"]
Fit = Literal["stretch", "center", "random"]
Retiming = Literal["timestamps", "diffusion-pipe", "musubi"]

RESHAPE_MODES: dict[str, Fit] = {"center": "center", "random": "random", "none": "random"}
_RATIO_RANGE = {"min_ar", "max_ar", "num_ar_buckets"}


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """Fields without a comment are the flags of the same name."""

    geometry: Geometry
    decoder: DecoderChoice = "auto"

    size_rule: SizeRule = "grid"  # which of the fields below choose the size
    height_buckets: tuple[int, ...]
    width_buckets: tuple[int, ...]
    resolutions: tuple[float, ...] = ()
    ar_buckets: tuple[float, ...] = ()
    min_ar: float = 0.5
    max_ar: float = 2.0
    num_ar_buckets: int = 13
    listed_buckets: tuple[tuple[Size, int], ...] = ()  # each size with its length
    no_upscale: bool = False
    fit: Fit = "center"  # how the picture gets into its bucket
    random_flip: float = 0.0
    flip_chance: float = 0.0  # at training time; above 0, the mirrored latent is cached too

    clip_mode: str = "head"
    frame_buckets: tuple[int, ...]
    max_num_frames: int | None = None
    target_fps: Fraction
    frame_stride: int = 1
    frame_sample: int = 1
    retiming: Retiming = "timestamps"  # whose rule changes the frame rate
    source_fps: float | None = None  # musubi-tuner's, in place of the file's rate
    every_length: bool = False  # cut clips of each length that fits, not just the longest
    rounds_lengths: bool = False  # a bucket stands for the legal length below it

    id_token: str = ""
    caption_prefix: str = ""
    shuffle_tags: int = 0
    keep_tags: int = 0
    tag_delimiter: str = ","
    max_caption_length: int | None = None  # EveryDream2's limit on a weighted shuffle


def recorded_flags(options: Mapping[str, Any]) -> SettingPairs:
    """Return the flags behind the `options` of dataset_info.json."""
    flags = {name: options[name] for name in Settings.__dataclass_fields__ if name in options}
    if "target_fps" in flags:
        flags["target_fps"] = Fraction(flags["target_fps"])
    return tuple((name, tuple(v) if isinstance(v, list) else v) for name, v in flags.items())


@lru_cache(maxsize=1024)
def resolve(geometry: Geometry, config: SettingPairs | None, flags: SettingPairs) -> Settings:
    """Merge the three layers. `config` is None for an input that no config lists."""
    given: dict[str, Any] = dict(flags)
    below = dict(geometry.without_config if config is None else config)
    sides = tuple(side for side in SIZE_BUCKETS if side % geometry.size_multiple == 0)
    defaults = {"frame_buckets": geometry.frame_buckets, "target_fps": geometry.fps}
    defaults |= {"height_buckets": sides, "width_buckets": sides}
    settings = Settings(geometry=geometry, **defaults | below | given)  # type: ignore[arg-type]

    # A flag also displaces whatever would have kept it from having an effect.
    changes: dict[str, Any] = {}
    if given.keys() & {"height_buckets", "width_buckets"}:
        changes["size_rule"] = given.get("size_rule", "grid")
    elif given.keys() & {"ar_buckets", *_RATIO_RANGE}:
        changes |= {"size_rule": "aspect", "ar_buckets": given.get("ar_buckets", ())}
    elif "resolutions" in given and settings.size_rule in ("grid", "listed"):
        ratios = tuple(width / height for (height, width), _ in settings.listed_buckets)
        changes |= {"size_rule": "aspect", "ar_buckets": ratios}
    if "frame_buckets" in given:
        pairs = ((size, n) for size, _ in settings.listed_buckets for n in given["frame_buckets"])
        changes |= {"listed_buckets": tuple(pairs), "rounds_lengths": False}
    if "target_fps" in given and settings.retiming == "musubi" and not settings.source_fps:
        changes["retiming"] = "timestamps"
    if "random_flip" in given:
        changes["flip_chance"] = 0.0
    if "max_num_frames" not in given and settings.clip_mode not in ("stride", "full"):
        changes["max_num_frames"] = (
            None  # a default cap must not disable a bucket that was asked for
        )
    settings = replace(settings, **changes)
    if config is None and settings.size_rule == "grid" and "fit" not in given:
        settings = replace(settings, fit="stretch")
    return settings
