"""The flags of the export command."""

import re
from argparse import ArgumentTypeError
from collections.abc import Sequence

from latentprep.cli import values
from latentprep.cli.parser import Parser
from latentprep.tools.export.options import DEFAULT_SHARD_SIZE, ExportOptions
from latentprep.tools.export.registry import FORMATS, SHARDED_FORMATS

_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9}


def main(arguments: Sequence[str], prog: str) -> int:
    parser = _build_parser(prog)
    given = {name: value for name, value in vars(parser.parse(arguments)).items() if value}
    if "shard_size" in given and given["format"] not in SHARDED_FORMATS:
        parser.error(f"--shard_size has no meaning for --format {given['format']}. Remove it")
    from latentprep.tools.export.job import export  # torch takes seconds, and --help needs none

    return export(ExportOptions(**given))


def _build_parser(prog: str) -> Parser:
    parser = Parser(
        prog=prog,
        description="Convert an output folder for another trainer, without encoding again.\n"
        "A rerun writes only what is missing or has changed, and removes what is stale.",
        epilog="formats:\n" + "\n".join(f"  {name:12}{use}" for name, use in FORMATS.items()),
        keep_lines=True,
    )
    add = parser.add_argument
    add("folder", type=values.path, metavar="OUT", help="the --output_dir of a run with latents")
    add("--format", choices=FORMATS, required=True, metavar="NAME", help="one of those below")
    add("--to", type=values.path, required=True, metavar="DIR", help="the folder to write")
    add(
        "--shard_size",
        type=_size,
        metavar="SIZE",
        help=f"the largest file of {' or '.join(SHARDED_FORMATS)} "
        f"(default: {DEFAULT_SHARD_SIZE // _UNITS['MB']}MB)",
    )
    return parser


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]B)", text.upper())
    size = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not size:
        raise ArgumentTypeError(f"{text!r} is not a size above 0, such as 200MB or 1.5GB")
    return size
