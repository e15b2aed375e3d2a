"""The flags of the report."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from latentprep.cli import values
from latentprep.cli.launch import run_alone
from latentprep.cli.parser import Parser
from latentprep.console import printable


def main(arguments: Sequence[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Write OUT/report/index.html, a page that shows what a folder holds: its "
        "buckets, crops, captions, warnings and rejected inputs. It opens offline.",
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="OUT", help="the --output_dir of a finished run")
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
        help="for --decode: cpu, mps, cuda or cuda:N (default: cuda if there is one)",
    )
    flags = parser.parse(arguments)
    return run_alone(lambda: _report(flags.folder, flags.samples, flags.decode, flags.device))


def _report(root: Path, num_samples: int, num_decoded: int, device: str) -> int:
    from latentprep.tools.report.build import Decoding, write_report

    decoding = None
    if num_decoded:
        from latentprep.run.hardware import choose_device  # imports torch

        decoding = Decoding(num_decoded, choose_device(device, local_rank=0))
    written = write_report(root, num_samples, decoding)
    survey = written.survey
    faults = [
        f"{len(numbers)} {fault.value}" for fault, numbers in survey.faults.items() if numbers
    ]
    print(
        f"{survey.num_rows} samples, {written.num_rejected} rejected. "
        f"Warnings: {', '.join(faults) or 'none'}."
    )
    if psnrs := written.psnrs:
        print(
            f"PSNR of {len(psnrs)} decoded: mean {fmean(psnrs):.1f} dB, least {min(psnrs):.1f} dB."
        )
    print(printable(f"Open {written.page}"), flush=True)
    return 0
