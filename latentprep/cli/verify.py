"""The flags of `latentprep verify`."""

from collections.abc import Sequence

from latentprep.cli import values
from latentprep.cli.parser import Parser


def main(arguments: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Check every file that data.jsonl names: its checksum, shape, dtype and "
        "finite values.",
        epilog="Exit status: 0 when all is sound, 1 when anything was bad, 2 for a wrong flag.",
    )
    add = parser.add_argument
    add("folder", type=values.path, metavar="OUT", help="a job's --output_dir")
    add(
        "--repair",
        action="store_true",
        help="unlist the bad files and set them aside, so that the next run redoes just those",
    )
    add(
        "--reencode",
        type=values.whole_number(1),
        default=0,
        metavar="N",
        help="also compute N random latents again with diffusers' own encoder, and compare",
    )
    add(
        "--device",
        type=values.device,
        default="auto",
        metavar="NAME",
        help="for --reencode: cpu, mps, xpu, cuda or cuda:N (default: cuda if there is one)",
    )
    flags = parser.parse(arguments)
    from latentprep.tools.verify.check import verify  # imports torch

    return verify(
        flags.folder, repair=flags.repair, num_reencoded=flags.reencode, device=flags.device
    )
