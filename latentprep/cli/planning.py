"""The flags that plan samples. They have no default here, so that a config can supply one."""

from typing import Any

from latentprep.cli import values
from latentprep.cli.parser import Parser
from latentprep.plan.settings import CLIP_MODES, RESHAPE_MODES, SIZE_BUCKETS, Settings
from latentprep.sources.item import SettingPairs

_COUNT = values.whole_number(1)
_EXCLUSIVE = [
    (
        ("height_buckets", "width_buckets"),
        ("resolutions", "ar_buckets", "min_ar", "max_ar", "num_ar_buckets"),
    ),
    (("ar_buckets",), ("min_ar", "max_ar", "num_ar_buckets")),
]


def add_planning(parser: Parser) -> None:
    _add_sizes(parser)
    _add_clips(parser)
    _add_captions(parser)


def take_planning(flags: dict[str, Any], parser: Parser) -> SettingPairs:
    """Take the planning flags out of `flags`, and return those that were given."""
    flags["fit"] = RESHAPE_MODES.get(flags.pop("video_reshape_mode"))
    taken = {name: flags.pop(name) for name in Settings.__dataclass_fields__ if name in flags}
    given = {name: value for name, value in taken.items() if value is not None}
    for groups in _EXCLUSIVE:
        first, second = ([name for name in group if name in given] for group in groups)
        if first and second:
            parser.error(f"--{first[0]} and --{second[0]} choose the same thing. Remove one")
    return tuple((name, tuple(v) if isinstance(v, list) else v) for name, v in given.items())


def _add_sizes(parser: Parser) -> None:
    add = parser.add_argument_group("sizes").add_argument
    for axis in ("height", "width"):
        add(
            f"--{axis}_buckets",
            type=_COUNT,
            nargs="+",
            metavar="N",
            help=f"the nearest wins (default: {' '.join(map(str, SIZE_BUCKETS))})",
        )
    add(
        "--resolutions",
        type=_COUNT,
        nargs="+",
        metavar="N",
        help="in place of those two: cache each source at about N x N pixels, in its aspect bucket",
    )
    add(
        "--ar_buckets",
        type=values.ratio,
        nargs="+",
        metavar="RATIO",
        help="widths over heights, such as 16:9 or 0.75 (default: the series below)",
    )
    add("--min_ar", type=values.ratio, metavar="RATIO", help="the series' first (default: 0.5)")
    add("--max_ar", type=values.ratio, metavar="RATIO", help="the series' last (default: 2)")
    add("--num_ar_buckets", type=_COUNT, metavar="N", help="the series' length (default: 13)")
    add("--no_upscale", action="store_true", default=None, help="keep small sources small")
    add(
        "--video_reshape_mode",
        choices=RESHAPE_MODES,
        help="cover the bucket and crop; none also crops at random "
        "(default: stretch to height and width buckets, and crop the centre of others)",
    )
    add("--random_flip", type=values.chance, metavar="P", help="the chance that a clip is mirrored")
    add(
        "--seed",
        type=int,
        default=42,
        metavar="N",
        help="of crops, flips and tag orders (default: 42)",
    )


def _add_clips(parser: Parser) -> None:
    add = parser.add_argument_group("clips").add_argument
    add(
        "--clip_mode",
        choices=CLIP_MODES,
        metavar="MODE",
        help="stride spreads one clip over the video, whatever its speed. The others keep the "
        f"speed, at --target_fps: {', '.join(CLIP_MODES[1:])} "
        "(default: head, but stride for CogVideoX)",
    )
    add(
        "--target_fps",
        type=values.rate,
        metavar="FPS",
        help="the rate of the saved MP4s, and of the frames taken except under stride "
        "(default: the model's, 8 for CogVideoX)",
    )
    add(
        "--frame_buckets",
        type=_COUNT,
        nargs="+",
        metavar="N",
        help="clip lengths (default: the model's, 49 for CogVideoX)",
    )
    add(
        "--max_num_frames",
        type=_COUNT,
        metavar="N",
        help="caps a video's length when its bucket is chosen "
        "(default: none, but 49 for CogVideoX under stride and full)",
    )
    add(
        "--frame_stride",
        type=_COUNT,
        metavar="N",
        help="from one start to the next under slide (default: 1)",
    )
    add("--frame_sample", type=_COUNT, metavar="N", help="clips under uniform (default: 1)")


def _add_captions(parser: Parser) -> None:
    add = parser.add_argument_group("captions").add_argument
    add("--id_token", type=str.strip, metavar="TEXT", help="goes before each caption, with a space")
    add("--caption_prefix", metavar="TEXT", help="goes before each caption, exactly as it is")
    add(
        "--shuffle_tags",
        type=values.whole_number(0),
        metavar="N",
        help="also cache N orders of each caption's comma-separated tags",
    )
    add(
        "--keep_tags",
        type=values.whole_number(0),
        metavar="K",
        help="the first K tags stay in place (default: 0)",
    )
