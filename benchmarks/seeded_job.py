"""The main job under torchrun, with Wan's real-size VAE on seeded weights, and no download.

python -m benchmarks.seeded_job cuda|cpu [FOLDER]    on generated clips, or on those in FOLDER
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

_FLAGS = {
    "cuda": "--dtype bf16 --kernels triton --resolutions 632 --frame_buckets 1 17 33 81 "
    "--clip_mode cover",
    "cpu": "--resolutions 32 --frame_buckets 1 5",
}


def save_model(folder: Path) -> None:
    torch.manual_seed(0)
    AutoencoderKLWan().save_pretrained(folder / "vae")
    config = UMT5Config(vocab_size=256, d_model=256, d_ff=512, num_layers=2)
    UMT5EncoderModel(config).save_pretrained(folder / "text_encoder")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("$A !", special_tokens=[("!", 0)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "tokenizer")


def _run(words: str, *paths: Path | str) -> None:
    if status := subprocess.run([sys.executable, "-m", *words.split(), *paths]).returncode:
        raise SystemExit(status)


def main(device: str, clips: Path | None) -> None:
    with tempfile.TemporaryDirectory() as name:
        model, out = Path(name, "model"), Path(name, "out")
        save_model(model)
        if clips is None:
            _run("scripts.make_demo_clips", clips := Path(name, "clips"))
        ranks = "gpu" if device == "cuda" else 2
        _run(
            f"torch.distributed.run --standalone --nproc_per_node={ranks} -m latentprep prepare "
            f"--device {device} --save_latents_and_embeddings {_FLAGS[device]}",
            *(f"--model_id={model}", f"--data_root={clips}", f"--output_dir={out}"),
        )
        _run(f"latentprep verify --reencode 3 --device {device}", out)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3 or sys.argv[1] not in _FLAGS:
        raise SystemExit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]) if sys.argv[2:] else None)
