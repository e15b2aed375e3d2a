"""The flags of the export command."""

from collections.abc import Sequence
from dataclasses import MISSING

from latentprep.cli.parser import Parser
from latentprep.core import values
from latentprep.tools.export.options import DEFAULT_SHARD_SIZE, ExportOptions
from latentprep.tools.export.registry import FORMATS, SHARDED_FORMATS

_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9}
_FILE_SIZE = values.Rule(
    "a size above 0, such as 200MB or 1.5GB",
    lambda text: round(values.POSITIVE(text[:-2]) * _UNITS[text[-2:].upper()]),
    values.POSITIVE.accepts,
    "SIZE",
)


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
    parser.add_positional("folder", values.FOLDER.shown_as("OUT"), "a run's --output_dir")
    parser.add("format", values.one_of(tuple(FORMATS), "NAME"), "one of those below", MISSING)
    parser.add("to", values.FOLDER, "the folder to write", MISSING)
    parser.add(
        "shard_size",
        _FILE_SIZE,
        f"the largest file of {' or '.join(SHARDED_FORMATS)} "
        f"(default: {DEFAULT_SHARD_SIZE // _UNITS['MB']}MB)",
    )
    return parser
