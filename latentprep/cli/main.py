"""The `latentprep` command."""

import sys
from collections.abc import Sequence

from latentprep.cli import encode_text, export, merge, prepare, report, verify
from latentprep.cli.launch import run_alone
from latentprep.cli.parser import Parser
from latentprep.cli.signals import stopping_on_signals
from latentprep.core.console import show_messages

_COMMANDS = {
    "prepare": (prepare.main, "turn media and captions into tensors"),
    "encode-text": (encode_text.main, "encode the captions alone"),
    "verify": (verify.main, "check a folder's files"),
    "merge": (merge.main, "join the folders of several jobs"),
    "report": (report.main, "write a page that shows what a folder holds"),
    "export": (export.main, "convert a folder for another trainer"),
}


def main(arguments: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run the command that the first argument names, and return the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    listed = "".join(f"  {name:13}{purpose}\n" for name, (_, purpose) in _COMMANDS.items())
    epilog = f"commands:\n{listed}\nEach has its own --help."
    parser = Parser(prog="latentprep", epilog=epilog, keep_lines=True)
    parser.add_version()
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below")
    command = parser.parse([word.replace("_", "-") for word in arguments[:1]]).command
    show_messages()
    run, _ = _COMMANDS[command]
    with stopping_on_signals():
        return run_alone(lambda: run(arguments[1:], prog or f"latentprep {command}"))
