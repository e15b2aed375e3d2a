"""The flags of `latentprep merge`."""

from collections.abc import Sequence
from dataclasses import MISSING

from latentprep.cli.parser import Parser
from latentprep.core import values


def main(arguments: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Join the folders of --shard jobs, or any folders of one model, into a new "
        "one. Files are hard-linked where they can be, and the folders stay as they are.",
    )
    parser.add_positional("folders", values.FOLDER.shown_as("FOLDER"), "a job's output", nargs="+")
    parser.add("output_dir", values.FOLDER, "new, or an earlier merge", MISSING)
    shrink_help = "go on even if over 5% of an earlier merge's sources are now rejected"
    parser.add("allow_shrink", values.SWITCH, shrink_help)
    flags = parser.parse(arguments)
    from latentprep.tools.merge import merge

    return merge(flags.folders, flags.output_dir, allow_shrink=flags.allow_shrink)
