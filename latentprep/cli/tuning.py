"""The flags that say how the VAE is run."""

from argparse import ArgumentTypeError
from typing import Any

from latentprep.cli import values
from latentprep.cli.parser import Parser
from latentprep.core.errors import UsageError
from latentprep.models.tuning import Tuning


def add_tuning(parser: Parser) -> None:
    add = parser.add_argument_group("the VAE's speed and memory").add_argument
    add(
        "--batch_size",
        type=_batch_size,
        default=1,
        metavar="N",
        help="clips in one VAE call, or auto to go by pixels and free memory (default: 1)",
    )
    add(
        "--compile",
        choices=("auto", "on", "off"),
        default="auto",
        help="use torch.compile; auto does on CUDA, for a job that repays it (default: auto)",
    )
    add(
        "--stock_encoder",
        action="store_true",
        help="use diffusers' own encoder, which gives the same latents more slowly",
    )
    add(
        "--tf32",
        choices=("on", "off"),
        default="on",
        help="let fp32 convolutions on CUDA use TF32, as torch does (default: on)",
    )


def take_tuning(flags: dict[str, Any]) -> Tuning:
    """Take these flags out of `flags`."""
    tuning = Tuning(**{name: flags.pop(name) for name in Tuning.__dataclass_fields__})
    if tuning.stock_encoder and tuning.compile == "on":
        raise UsageError("--compile on has no meaning with --stock_encoder. Remove one of them.")
    return tuning


def _batch_size(text: str) -> int | str:
    try:
        return text if text == "auto" else values.whole_number(1)(text)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{error}, nor auto") from error
