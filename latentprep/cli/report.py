"""The flags of the report."""

from collections.abc import Sequence

from latentprep.cli import values
from latentprep.cli.parser import Parser


def main(arguments: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Write OUT/report/index.html, a page that shows what a folder holds: its "
        "buckets, crops, captions, warnings and rejected inputs. It opens offline.",
    )
    add = parser.add_argument
    add("folder", type=values.path, metavar="OUT", help="the --output_dir of a finished run")
    add(
        "--samples",
        type=values.whole_number(0),
        default=240,
        metavar="N",
        help="the most samples in the gallery (default: %(default)s)",
    )
    add(
        "--decode",
        type=values.whole_number(0),
        default=0,
        metavar="N",
        help="run N latents back through the VAE, and show them beside their input, with PSNR",
    )
    add(
        "--device",
        type=values.device,
        default="auto",
        metavar="NAME",
        help="for --decode: cpu, mps, xpu, cuda or cuda:N (default: cuda if there is one)",
    )
    flags = parser.parse(arguments)
    from latentprep.tools.report.build import Decoding, write_report  # --help needs no decoder

    decoding = None
    if flags.decode:
        from latentprep.models.hardware import choose_device  # imports torch

        decoding = Decoding(flags.decode, choose_device(flags.device, local_rank=0))
    write_report(flags.folder, flags.samples, decoding)
    return 0
