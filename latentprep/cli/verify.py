"""The flags of `latentprep verify`."""

from collections.abc import Sequence

from latentprep.cli.parser import Parser
from latentprep.core import values


def main(arguments: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Check every file that data.jsonl names: its checksum, shape, dtype and "
        "finite values.",
        epilog="Exit status: 0 when all is sound, 1 when anything was bad, 2 for a wrong flag.",
    )
    parser.add_positional("folder", values.FOLDER.shown_as("OUT"), "a job's --output_dir")
    repair_help = "unlist the bad files and set them aside, so that the next run redoes just those"
    parser.add("repair", values.SWITCH, repair_help)
    reencode_help = "also compute N random latents again with diffusers' own encoder, and compare"
    parser.add("reencode", values.SIZE, reencode_help, default=0)
    device_help = "for --reencode: cpu, mps, xpu, cuda or cuda:N (default: cuda if there is one)"
    parser.add("device", values.DEVICE, device_help, default="auto")
    flags = parser.parse(arguments)
    from latentprep.tools.verify.check import verify  # imports torch

    return verify(
        flags.folder, repair=flags.repair, num_reencoded=flags.reencode, device=flags.device
    )
