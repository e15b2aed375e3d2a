"""The `latentprep` command."""

import sys
from collections.abc import Sequence

from latentprep import __version__
from latentprep.cli import encode_text, prepare
from latentprep.cli.launch import run_alone
from latentprep.cli.parser import Parser
from latentprep.cli.signals import stopping_on_signals
from latentprep.console import show_messages

_COMMANDS = {"prepare": prepare.main, "encode-text": encode_text.main}


def main(arguments: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run the command that the first argument names, and return the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = Parser(prog="latentprep", epilog="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=f"latentprep {__version__}")
    parser.add_argument(
        "command",
        choices=_COMMANDS,
        help="prepare: turn media and captions into tensors; encode-text: captions alone",
    )
    command = parser.parse([word.replace("_", "-") for word in arguments[:1]]).command
    show_messages()
    with stopping_on_signals():
        return run_alone(lambda: _COMMANDS[command](arguments[1:], prog or f"latentprep {command}"))
