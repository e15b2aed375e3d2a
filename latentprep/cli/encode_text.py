"""The flags of the text pass. It has three uses, and each has its own parser."""

from collections.abc import Sequence
from dataclasses import MISSING, replace
from functools import partial

from latentprep.cli import prepare
from latentprep.cli.launch import run_on_all_ranks
from latentprep.cli.parser import Parser, build, flags_in
from latentprep.core import values
from latentprep.core.flags import flags_of
from latentprep.models.request import ModelRequest
from latentprep.sources.llamagen import CAPTION_KEYS

_PRECISION = replace(
    values.DTYPE, convert=lambda name: values.DTYPE("fp32" if name == "none" else name)
)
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
    model = build(ModelRequest, flags)
    flags = {name: value for name, value in flags.items() if name not in flags_of(model)}
    from latentprep.prepare.text_only.musubi import MusubiOptions, cache_text

    return run_on_all_ranks(partial(cache_text, MusubiOptions(model=model, **flags)))


def _parser(prog: str, description: str, epilog: str | None = None) -> Parser:
    parser = Parser(prog=prog, description=description, epilog=epilog, keep_lines=True)
    parser.add_version()
    device_help = "cpu, mps, xpu, cuda or cuda:N (default: cuda if there is one)"
    parser.add("device", values.DEVICE, device_help, default="auto")
    parser.add("strict", values.SWITCH, "exit with status 1 if any input is left out or in doubt")
    return parser


def _llamagen_parser(prog: str) -> Parser:
    parser = _parser(prog, "Write LlamaGen's T5 features, a .npy file for each line of JSONL.")
    add = parser.add
    add("data_path", values.FOLDER, "the folder of JSONL files", MISSING)
    add("t5_path", values.FOLDER, "the output folder", MISSING)
    add("data_start", values.COUNT, "the first position in the sorted folder, from 0", MISSING)
    add("data_end", values.COUNT, "the last position to take", MISSING)
    add("caption_key", values.one_of(CAPTION_KEYS), "which of a line's captions", default="blip")
    add("trunc_caption", values.SWITCH, "keep the text before the first full stop")
    add("t5_model_path", values.FOLDER, "holds the model", default="pretrained_models/t5-ckpt")
    add("t5_model_type", values.NAME, "its subfolder", default="flan-t5-xl")
    add("precision", _PRECISION, "bf16, fp16, or none for fp32", default="bf16")
    add("global_seed", values.INTEGER, "accepted; nothing here is random", default=0)
    add("num_workers", values.COUNT, "writer threads, of which up to 8 are used", default=24)
    return parser


def _musubi_parser(prog: str) -> Parser:
    parser = _parser(
        prog, "Write musubi-tuner's HunyuanVideo text cache into each cache_directory.", _USES
    )
    add, path = parser.add, values.TEXT.shown_as("PATH")
    add("dataset_config", values.FILE, "musubi-tuner's, in TOML or JSON", MISSING, repeatable=True)
    add("text_encoder1", path, "the LLM: a folder or a safetensors file")
    add("text_encoder2", path, "CLIP-L: a folder or a safetensors file")
    add(
        "model_id",
        values.TEXT.shown_as("ID"),
        "supplies the encoders, configs and tokenizers that those lack",
        default="hunyuanvideo-community/HunyuanVideo",
    )
    add("text_encoder_dtype", values.DTYPE, "fp32, fp16 or bf16", default="float16")
    add("fp8_llm", values.SWITCH, "hold the LLM's weights in fp8")
    add("batch_size", values.SIZE, "captions", default=16)
    add("num_workers", values.COUNT, "writer threads", default=4)
    add("skip_existing", values.SWITCH, "keep the files whose caption and encoders are unchanged")
    add("keep_cache", values.SWITCH, "accepted; other sources' files are always kept")
    add("encoding", values.ENCODING, "of text files that are not Unicode")
    return parser
