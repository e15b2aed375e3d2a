"""The flags that choose the model."""

from typing import Any

from latentprep.cli import values
from latentprep.cli.parser import Parser
from latentprep.models.registry import FAMILIES
from latentprep.models.request import DEFAULT_MODEL_ID, ModelRequest


def add_model(parser: Parser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model_id",
        metavar="ID",
        help="a Hub repository, a diffusers folder, or demo, whose latents are not for training "
        f"(default: {DEFAULT_MODEL_ID})",
    )
    add("--revision", metavar="REF", help="a branch, tag or commit of that repository")
    add(
        "--family",
        choices=FAMILIES,
        metavar="NAME",
        help=f"one of {', '.join(FAMILIES)} (default: recognised from the model's configs)",
    )
    for flag, part in (
        ("vae", "vae"),
        ("text_encoder1", "text_encoder"),
        ("text_encoder2", "text_encoder_2"),
    ):
        add(
            f"--{flag}",
            metavar="PATH",
            help=f"a folder, repository or single file in place of its {part}",
        )
    add(
        "--dtype",
        type=values.dtype,
        default="float32",
        metavar="TYPE",
        help="of the models and the saved tensors: fp32, fp16 or bf16 (default: fp32)",
    )
    for flag in ("--vae_dtype", "--text_encoder_dtype"):
        add(flag, type=values.dtype, metavar="TYPE", help="in place of --dtype, for that part")
    add("--fp8_llm", action="store_true", help="hold the large text encoder's weights in fp8")
    add(
        "--max_sequence_length",
        type=values.whole_number(1),
        metavar="N",
        help="the most tokens in an embedding (default: the model's, 226 for CogVideoX)",
    )
    add(
        "--text_mask",
        choices=("on", "off"),
        help="whether T5 is told where the padding is (default: as in the model's pipeline)",
    )
    add(
        "--image_template",
        action="store_true",
        help="for HunyuanVideo: encode the captions of stills with its image template",
    )
    add(
        "--use_tiling",
        action="store_true",
        help="encode in tiles, which saves memory and changes the latents",
    )
    add(
        "--whole_clips",
        action="store_true",
        help="for HunyuanVideo: encode a clip in one pass, as musubi-tuner does, and not in "
        "diffusers' windows of 17 frames",
    )
    add("--use_slicing", action="store_true", help="encode a batch one clip at a time")


def take_model(flags: dict[str, Any]) -> ModelRequest:
    """Take the model's flags out of `flags`."""
    dtype = flags.pop("dtype", "float32")
    given = {name: flags.pop(name) for name in ModelRequest.__dataclass_fields__ if name in flags}
    given |= {name: given.get(name) or dtype for name in ("vae_dtype", "text_encoder_dtype")}
    return ModelRequest(**given)
