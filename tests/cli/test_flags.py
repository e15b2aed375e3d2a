"""A flag that is declared as a field reaches the command line and the loader, with one rule."""

from dataclasses import dataclass
from fractions import Fraction

import pytest

from latentprep.cli.parser import Parser
from latentprep.cli.prepare import parse_options
from latentprep.core import values
from latentprep.core.errors import UsageError
from latentprep.core.flags import build, flag
from latentprep.loaders.training.media import planning_flags


def options_of(flags):
    return parse_options(f"--data_root a --output_dir b {flags}".split(), prog="prepare")


def test_one_field_makes_a_flag():
    @dataclass
    class Toy:
        num_legs: int = flag(values.SIZE, "100% of them", default=4)
        barks: bool = flag(values.SWITCH, "at night")

    parser = Parser()
    parser.add_fields(Toy)

    assert build(Toy, vars(parser.parse([]))) == Toy(num_legs=4, barks=False)
    assert build(Toy, vars(parser.parse(["--num-legs=3", "--barks"]))) == Toy(3, True)
    assert "100% of them (default: 4)" in parser.format_help()


@pytest.mark.parametrize(
    ("flags", "keywords", "expected"),
    [
        ("--resolutions 512", {"resolutions": 512}, {"resolutions": (512,)}),
        ("--ar_buckets 2:1 1", {"ar_buckets": ["2:1", 1]}, {"ar_buckets": (2.0, 1.0)}),
        ("--target_fps 29.97", {"target_fps": 29.97}, {"target_fps": Fraction(2997, 100)}),
        ("--target_fps 24/7", {"target_fps": Fraction(24, 7)}, {"target_fps": Fraction(24, 7)}),
        ("--random_flip 1", {"random_flip": 1}, {"random_flip": 1.0}),
        ("--video_reshape_mode none", {"video_reshape_mode": "none"}, {"fit": "random"}),
        ("--no_upscale", {"no_upscale": True}, {"no_upscale": True}),
        ("--keep_tags 0", {"keep_tags": 0, "no_upscale": False}, {"keep_tags": 0}),
    ],
)
def test_flags_and_keywords_mean_the_same(flags, keywords, expected):
    # As text, because 1 and 1.0 give different keys.
    assert repr(dict(options_of(flags).planning)) == repr(expected)
    assert repr(dict(planning_flags(keywords))) == repr(expected)


@pytest.mark.parametrize("value", ["nan", "inf", "1e999999999", "1/0", "-1", "1,5", ""])
@pytest.mark.parametrize("name", ["frame_stride", "target_fps", "min_ar", "random_flip"])
def test_flags_and_keywords_refuse_the_same(capsys, name, value):
    with pytest.raises(SystemExit, match="2"):
        options_of(f"--{name}={value}")
    with pytest.raises(UsageError, match=f"{name} is {value!r}, but must be"):
        planning_flags({name: value})

    assert f"--{name}: {value!r} is not" in capsys.readouterr().err


def test_a_part_takes_the_common_dtype_unless_it_has_its_own():
    model = options_of("--dtype bf16 --vae_dtype fp32").model

    assert (model.vae_dtype, model.text_encoder_dtype) == ("float32", "bfloat16")


@pytest.mark.parametrize(
    ("flags", "matters"),
    [("--seed 1", True), ("--fan_out", True), ("--device cpu", False), ("--batch_size 2", False)],
)
def test_nodes_may_differ_only_in_speed(flags, matters):
    assert (options_of(flags).shared() != options_of("").shared()) == matters


def test_an_input_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_options(["--output_dir", "b"], prog="prepare")

    assert "--data_root and --dataset_config" in capsys.readouterr().err
