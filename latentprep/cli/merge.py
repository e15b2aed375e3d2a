"""The flags of `latentprep merge`."""

from collections.abc import Sequence

from latentprep.cli import values
from latentprep.cli.parser import Parser


def main(arguments: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Join the folders of --shard jobs, or any folders of one model, into a new "
        "one. Files are hard-linked where they can be, and the folders stay as they are.",
    )
    parser.add_argument(
        "folders", type=values.path, nargs="+", metavar="FOLDER", help="a job's output"
    )
    parser.add_argument(
        "--output_dir",
        type=values.path,
        required=True,
        metavar="DIR",
        help="new, or an earlier merge",
    )
    parser.add_argument(
        "--allow_shrink",
        action="store_true",
        help="go on even if over 5%% of an earlier merge's sources are now rejected",
    )
    flags = parser.parse(arguments)
    from latentprep.tools.merge import merge

    return merge(flags.folders, flags.output_dir, allow_shrink=flags.allow_shrink)
