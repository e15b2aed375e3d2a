"""How one input becomes samples. A setting comes from a flag, else a config, else the model."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

from latentprep.errors import UsageError
from latentprep.geometry import Geometry
from latentprep.media.info import DecoderChoice, Size
from latentprep.sources.item import Choices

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


@lru_cache(maxsize=1024)
def resolve(geometry: Geometry, config: Choices | None, flags: Choices) -> Settings:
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
        changes["size_rule"] = "aspect"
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


def check(settings: Settings, origin: str) -> None:
    """Refuse what the model cannot take. `origin` names the config, or is empty."""
    for problem in _problems(settings):
        raise UsageError(f"{origin}: {problem}" if origin else problem)


def _problems(settings: Settings) -> list[str]:
    geometry, rule, problems = settings.geometry, settings.size_rule, []
    multiple, stride = geometry.size_multiple, geometry.temporal_stride

    sides = [*settings.height_buckets, *settings.width_buckets] if rule == "grid" else []
    if rule == "listed":
        sides = [side for size, _ in settings.listed_buckets for side in size]
    for side in sides:
        if excess := side % multiple:
            nearest = " or ".join(str(n) for n in (side - excess, side - excess + multiple) if n)
            problems.append(f"A side of {side} is not a multiple of {multiple}. Use {nearest}.")

    for length in () if settings.rounds_lengths else settings.frame_buckets:
        if length > 1 and not geometry.takes_video:
            problems.append(f"The model takes stills, and not clips of {length} frames. Use 1.")
        elif not geometry.takes(length):
            below = geometry.round_down(length)
            above = below - 1 + stride + min(geometry.legal_remainders)
            problems.append(f"The model cannot take {length} frames. Use {below} or {above}.")

    if rule == "aspect" and not settings.resolutions:
        problems.append("Aspect buckets need an area. Add --resolutions, as in --resolutions 512.")
    if rule == "aspect" and not settings.ar_buckets and settings.min_ar > settings.max_ar:
        problems.append(f"min_ar {settings.min_ar} is over max_ar {settings.max_ar}. Swap them.")
    cap, shortest = settings.max_num_frames, min(settings.frame_buckets)
    if cap and cap < shortest and settings.clip_mode not in ("stride", "full"):
        problems.append(
            f"--max_num_frames {cap} is below the shortest bucket, {shortest}. Raise it."
        )
    return problems
