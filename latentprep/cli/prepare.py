"""The flags of the main job."""

from collections.abc import Sequence

from latentprep.cli import values
from latentprep.cli.launch import run_on_all_ranks
from latentprep.cli.model import add_model, take_model
from latentprep.cli.parser import Parser
from latentprep.cli.planning import add_planning, take_planning
from latentprep.cli.tuning import add_tuning, take_tuning
from latentprep.core.version import __version__
from latentprep.prepare.options import Options

_EVERYTHING = "Turn videos, pictures and captions into VAE latents and text embeddings."
_TEXT_ONLY = (
    "Encode the captions alone, and keep any latents that the folder has. It takes the command "
    "line of prepare_dataset.py, whose flags for pixels have no effect here."
)


def main(arguments: Sequence[str], prog: str, text_only: bool = False) -> int:
    options = parse_options(arguments, prog, text_only)
    from latentprep.prepare.job import Job  # torch takes seconds to import, and --help needs none

    return run_on_all_ranks(lambda ranks: Job(options, ranks).run())


def parse_options(arguments: Sequence[str], prog: str, text_only: bool = False) -> Options:
    parser = _build_parser(prog, _TEXT_ONLY if text_only else _EVERYTHING)
    flags = vars(parser.parse(arguments))
    if flags["dataset_config"] or flags["layout"] != "auto":
        for name in ("dataset_file", "caption_column", "video_column"):
            if flags[name]:
                parser.error(f"--{name} has no meaning beside a trainer's config. Remove it")
    if flags["decode_timeout"] and flags["dataloader_num_workers"] == 0:
        parser.error("--decode_timeout needs a worker to stop. Remove --dataloader_num_workers 0")
    planning, model = take_planning(flags, parser), take_model(flags)
    tuning = take_tuning(flags)
    return Options(planning=planning, model=model, tuning=tuning, text_only=text_only, **flags)


def _build_parser(prog: str, purpose: str) -> Parser:
    parser = Parser(
        prog=prog,
        usage="%(prog)s --data_root DIR --output_dir DIR [...]",
        description=f"{purpose} Run it with python or torchrun. A rerun encodes only what is "
        "missing. Flags take - and _ alike.",
        epilog="Exit status: 0 when the manifest is complete, 1 when the run failed or produced "
        "no sample, 2 for a wrong flag or list.",
    )
    parser.add_argument("--version", action="version", version=f"latentprep {__version__}")
    for add_group in (_add_inputs, add_planning, add_model, _add_outputs, _add_reruns, _add_speed):
        add_group(parser)
    add_tuning(parser)
    return parser


def _add_inputs(parser: Parser) -> None:
    group = parser.add_argument_group("inputs")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--data_root",
        type=values.path,
        metavar="DIR",
        help="the folder with the media; its layout is found if no flag below gives one",
    )
    add(
        "--dataset_config",
        type=values.path,
        action="append",
        default=[],
        metavar="FILE",
        help="of diffusion-pipe, musubi-tuner or EveryDream2, in place of --data_root; repeatable",
    )
    add = group.add_argument
    add(
        "--layout",
        choices=("auto", "everydream"),
        default="auto",
        help="everydream reads --data_root as EveryDream2 does (default: auto)",
    )
    add(
        "--dataset_file",
        type=values.path,
        metavar="FILE",
        help="a CSV, TSV, JSON, JSONL or Parquet table, with paths relative to --data_root",
    )
    add(
        "--caption_column",
        metavar="NAME",
        help="the table's caption column, or a list file in --data_root "
        "(default: caption, or another usual name)",
    )
    add(
        "--video_column",
        metavar="NAME",
        help="the table's path column, or a list file in --data_root "
        "(default: video, or another usual name)",
    )
    add(
        "--encoding",
        type=values.encoding,
        metavar="NAME",
        help="of text files that are not Unicode (default: Windows-1252, with a warning)",
    )
    add(
        "--decoder",
        choices=("auto", "decord", "pyav"),
        help="for videos; decord rejects those that it would misread (default: auto)",
    )


def _add_outputs(parser: Parser) -> None:
    add = parser.add_argument_group("outputs").add_argument
    add("--output_dir", type=values.path, required=True, metavar="DIR", help="shared by all ranks")
    add(
        "--save_latents_and_embeddings",
        action="store_true",
        help="without this, no model is used and no tensor is written",
    )
    add(
        "--save_image_latents",
        action="store_true",
        help="also save each first frame as a PNG, and its latent",
    )
    add("--no_save_videos", action="store_true", help="do not save the resized clips and stills")
    add(
        "--fan_out",
        action="store_true",
        help="spread each kind of file over 256 subfolders, for sets of over 100,000 samples",
    )
    add(
        "--shard",
        type=values.shard,
        metavar="I/N",
        help="take part I (from 0) of N, into a folder of its own; latentprep merge joins them",
    )
    add(
        "--dry_run",
        action="store_true",
        help="print the buckets, rejections and disk space; load no weights and write nothing",
    )
    add("--strict", action="store_true", help="exit with status 1 if any input is rejected")


def _add_reruns(parser: Parser) -> None:
    add = parser.add_argument_group("reruns").add_argument
    add(
        "--prune",
        action="store_true",
        help="delete the files that we wrote and the manifest no longer names",
    )
    add(
        "--allow_shrink",
        action="store_true",
        help="go on even if over 5%% of the cached sources cannot be read, or if --prune would "
        "delete over a quarter of them",
    )
    add("--regenerate_cache", action="store_true", help="encode everything again")


def _add_speed(parser: Parser) -> None:
    add = parser.add_argument_group("speed and memory, for each rank").add_argument
    add(
        "--device",
        type=values.device,
        default="auto",
        metavar="NAME",
        help="cpu, mps, xpu, cuda (the GPU of LOCAL_RANK) or cuda:N "
        "(default: cuda if there is one)",
    )
    add(
        "--dataloader_num_workers",
        type=values.whole_number(0),
        metavar="N",
        help="decode processes; 0 decodes inside the rank (default: its cores, up to 8)",
    )
    add(
        "--num_decode_threads",
        type=values.whole_number(0),
        default=0,
        metavar="N",
        help="in each decoder (default: 0, which shares out the rank's cores)",
    )
    add(
        "--num_artifact_workers",
        type=values.whole_number(1),
        default=4,
        metavar="N",
        help="writer threads (default: 4)",
    )
    add(
        "--decode_timeout",
        type=values.seconds,
        metavar="SECONDS",
        help="reject a file whose probe or next clip takes longer (default: 60, and more for "
        "larger files)",
    )
    add("--pin_memory", action="store_true", help="accepted; memory is always pinned on CUDA")
