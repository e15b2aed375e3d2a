"""Time the main job against the baseline, on Linux: python -m benchmarks.main_job"""

import contextlib
import io
import re
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from random import Random

import torch
from diffusers import AutoencoderKLCogVideoX
from transformers import AutoTokenizer, T5EncoderModel

from benchmarks import baseline
from benchmarks.measure import cost_of, make_clip, print_row
from latentprep.cli.main import main as latentprep
from latentprep.data.catalog import read_clip
from latentprep.media.info import Decoder
from latentprep.media.probe import probe
from latentprep.models.demo import TEXT_MODEL_ID
from latentprep.plan.clip import ClipRules, plan_clip

FULL_SHAPE = (49, 480, 720)
SMALL_SHAPE = (17, 64, 96)
NUM_CLIPS = 24


def our_read(path: Path, decoder: Decoder) -> object:
    """Everything that a clip costs before the encoder: hashing, probing and decoding."""
    frames, height, width = FULL_SHAPE
    rules = ClipRules(
        fit="stretch",
        max_num_frames=frames,
        frame_buckets=(frames,),
        height_buckets=(height,),
        width_buckets=(width,),
    )
    source = probe(path)
    return read_clip(source, plan_clip(source.info, rules, Random(0)), decoder, threads=1)


def baseline_read(path: Path) -> object:
    torch.set_num_threads(1)  # idle threads spin, which would count against it
    return baseline.read_clip(path, FULL_SHAPE)


def our_job(root: Path, out: Path, model: str | Path) -> tuple[float, dict[str, float]]:
    """Return the wall time, and the summary's seconds for each activity."""
    buckets = "--frame_buckets {} --height_buckets {} --width_buckets {}".format(*SMALL_SHAPE)
    flags = f"--device cpu --save_latents_and_embeddings {buckets}".split()
    flags += ["--data_root", str(root), "--output_dir", str(out), "--model_id", str(model)]
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        if latentprep(["prepare", *flags]):
            raise SystemExit(summary.getvalue())
    parts = re.findall(r"[:,] ([A-Za-z ]+) ([\d.]+) s", summary.getvalue())
    return time.perf_counter() - start, {activity: float(seconds) for activity, seconds in parts}


def compare_decoding(folder: Path) -> None:
    for name, size in (("1080p", "1920x1080"), ("4K", "3840x2160")):
        path = make_clip(folder / f"{name}.mp4", size)
        plain = cost_of(partial(baseline_read, path))
        for decoder in ("pyav", "decord"):
            ours = cost_of(partial(our_read, path, decoder))
            print_row(
                f"{name} to 49x480x720, {decoder}: CPU time, peak memory",
                *(f"{c.cpu_seconds:.2f} s, {c.peak_megabytes:.0f} MB" for c in (plain, ours)),
                f"{plain.cpu_seconds / ours.cpu_seconds:.1f}x",
            )


def compare_jobs(folder: Path) -> None:
    root = folder / "clips"
    root.mkdir()
    captions = {}
    for number in range(NUM_CLIPS):
        path = make_clip(root / f"{number:02}.mp4", "1920x1080", hue=15 * number)
        captions[path] = f"A test pattern, with its hues turned by {15 * number} degrees."
        path.with_suffix(".txt").write_text(captions[path])
    model = _real_size_checkpoint(folder / "model")  # this also finishes imports and downloads

    start = time.perf_counter()
    baseline.prepare(captions, SMALL_SHAPE, folder / "baseline")
    plain = time.perf_counter() - start
    for label in (
        f"{NUM_CLIPS} clips to 17x64x96, demo model",
        "The same again, with nothing to do",
    ):
        ours, _ = our_job(root, folder / "ours", "demo")
        print_row(f"{label}: wall time", f"{plain:.1f} s", f"{ours:.2f} s", f"{plain / ours:.1f}x")

    shutil.rmtree(folder / "ours")
    _, seconds = our_job(root, folder / "ours", model)
    waiting = seconds["waiting for frames"] + seconds["waiting for writers"]
    loop = waiting + seconds["VAE"]
    share = f"{waiting:.1f} s of {loop:.1f} s"
    print_row("The same, real-size VAE: the encoder waits", "", share, f"{waiting / loop:.1%}")


def _real_size_checkpoint(folder: Path) -> Path:
    torch.manual_seed(0)
    AutoencoderKLCogVideoX().save_pretrained(folder / "vae")
    T5EncoderModel.from_pretrained(TEXT_MODEL_ID).save_pretrained(folder / "text_encoder")
    AutoTokenizer.from_pretrained(TEXT_MODEL_ID).save_pretrained(folder / "tokenizer")
    return folder


def main() -> None:
    print_row("Work", "Baseline", "latentprep", "Ratio")
    print_row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as folder:
        compare_decoding(Path(folder))
        compare_jobs(Path(folder))


if __name__ == "__main__":
    main()
