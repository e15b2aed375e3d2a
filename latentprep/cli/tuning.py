"""The flags that say how the VAE is run."""

from typing import Any

from latentprep.cli import values
from latentprep.cli.parser import Parser
from latentprep.models.tuning import Tuning


def add_tuning(parser: Parser) -> None:
    add = parser.add_argument_group("the VAE's speed and memory").add_argument
    add(
        "--batch_size",
        type=values.whole_number(1),
        default=1,
        metavar="N",
        help="clips in one VAE call (default: 1)",
    )


def take_tuning(flags: dict[str, Any]) -> Tuning:
    """Take these flags out of `flags`."""
    return Tuning(**{name: flags.pop(name) for name in Tuning.__dataclass_fields__})
