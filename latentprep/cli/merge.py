"""The flags of `latentprep merge`."""

from collections.abc import Sequence
from pathlib import Path

from latentprep.cli.parser import Parser


def main(arguments: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Join the folders of --shard jobs, or any folders of one model, into a new "
        "one. Files are hard-linked where they can be, and the folders stay as they are.",
    )
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER", help="a job's output")
    parser.add_argument(
        "--output_dir", type=Path, required=True, metavar="DIR", help="new, or an earlier merge"
    )
    flags = parser.parse(arguments)
    from latentprep.tools.merge import merge

    return merge(flags.folders, flags.output_dir)
