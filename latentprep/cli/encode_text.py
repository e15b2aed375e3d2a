"""The flags of the text pass. It has three uses, and each has its own parser."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from latentprep.cli import prepare, values
from latentprep.cli.launch import run_on_all_ranks
from latentprep.cli.model import take_model
from latentprep.cli.parser import Parser, flags_in
from latentprep.core.version import __version__
from latentprep.sources.llamagen import CAPTION_KEYS

_USES = """This command has three uses. Add --help to one for its flags:
  --output_dir DIR        text alone into a latentprep folder, with prepare_dataset.py's flags
  --t5-path DIR           LlamaGen's .npy files
  neither (shown above)   musubi-tuner's text cache for HunyuanVideo"""


def main(arguments: Sequence[str], prog: str) -> int:
    if "--output_dir" in flags_in(arguments):
        return prepare.main(arguments, prog, text_only=True)
    if {"--t5_path", "--data_path"} & set(flags_in(arguments)):
        flags = vars(_llamagen_parser(prog).parse(arguments))
        del flags["global_seed"]
        from latentprep.prepare.text_only.llamagen import LlamaGenOptions, extract

        return run_on_all_ranks(partial(extract, LlamaGenOptions(**flags)))
    parser = _musubi_parser(prog)
    if "--data_root" in flags_in(arguments):
        parser.error("--data_root needs --output_dir")
    flags = vars(parser.parse(arguments))
    del flags["keep_cache"]
    model = take_model(flags)
    from latentprep.prepare.text_only.musubi import MusubiOptions, cache_text

    return run_on_all_ranks(partial(cache_text, MusubiOptions(model=model, **flags)))


def _parser(prog: str, description: str, epilog: str | None = None) -> Parser:
    parser = Parser(prog=prog, description=description, epilog=epilog, keep_lines=True)
    parser.add_argument("--version", action="version", version=f"latentprep {__version__}")
    parser.add_argument(
        "--device",
        type=values.device,
        default="auto",
        metavar="NAME",
        help="cpu, mps, xpu, cuda or cuda:N (default: cuda if there is one)",
    )
    parser.add_argument(
        "--strict", action="store_true", help="exit with status 1 if any input is left out"
    )
    return parser


def _llamagen_parser(prog: str) -> Parser:
    parser = _parser(prog, "Write LlamaGen's T5 features, a .npy file for each line of JSONL.")
    add = parser.add_argument
    add(
        "--data_path",
        type=values.path,
        required=True,
        metavar="DIR",
        help="the folder of JSONL files",
    )
    add("--t5_path", type=values.path, required=True, metavar="DIR", help="the output folder")
    for name, which in (("start", "first"), ("end", "last")):
        add(
            f"--data_{name}",
            type=values.whole_number(0),
            required=True,
            metavar="N",
            help=f"the {which} position to take in the sorted folder, from 0",
        )
    add("--caption_key", choices=CAPTION_KEYS, default="blip", help="(default: blip)")
    add("--trunc_caption", action="store_true", help="keep the text before the first full stop")
    add(
        "--t5_model_path",
        type=values.path,
        default=Path("pretrained_models/t5-ckpt"),
        metavar="DIR",
        help="(default: %(default)s)",
    )
    add(
        "--t5_model_type",
        default="flan-t5-xl",
        metavar="NAME",
        help="its subfolder (default: flan-t5-xl)",
    )
    add(
        "--precision",
        type=lambda text: values.dtype("fp32" if text == "none" else text),
        default="bf16",
        metavar="TYPE",
        help="bf16, fp16, or none for fp32 (default: bf16)",
    )
    add("--global_seed", type=int, default=0, metavar="N", help="accepted; nothing here is random")
    add(
        "--num_workers",
        type=values.whole_number(0),
        default=24,
        metavar="N",
        help="writer threads, of which up to 8 are used",
    )
    return parser


def _musubi_parser(prog: str) -> Parser:
    parser = _parser(
        prog, "Write musubi-tuner's HunyuanVideo text cache into each cache_directory.", _USES
    )
    add = parser.add_argument
    add(
        "--dataset_config",
        type=values.path,
        action="append",
        required=True,
        metavar="FILE",
        help="musubi-tuner's, in TOML or JSON",
    )
    for number, name in ((1, "the LLM"), (2, "CLIP-L")):
        add(
            f"--text_encoder{number}",
            metavar="PATH",
            help=f"{name}: a folder or a safetensors file",
        )
    add(
        "--model_id",
        default="hunyuanvideo-community/HunyuanVideo",
        metavar="ID",
        help="supplies the encoders, configs and tokenizers that those lack (default: %(default)s)",
    )
    add(
        "--text_encoder_dtype",
        type=values.dtype,
        default="float16",
        metavar="TYPE",
        help="(default: float16)",
    )
    add("--fp8_llm", action="store_true", help="hold the LLM's weights in fp8")
    add(
        "--batch_size",
        type=values.whole_number(1),
        default=16,
        metavar="N",
        help="captions (default: 16)",
    )
    add(
        "--num_workers",
        type=values.whole_number(0),
        default=4,
        metavar="N",
        help="writer threads (default: 4)",
    )
    add(
        "--skip_existing",
        action="store_true",
        help="keep the files whose caption and encoders are unchanged",
    )
    add("--keep_cache", action="store_true", help="accepted; other sources' files are always kept")
    add(
        "--encoding",
        type=values.encoding,
        metavar="NAME",
        help="of text files that are not Unicode",
    )
    return parser
