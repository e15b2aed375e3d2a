"""The loader against bare loops. Run `python -m benchmarks.loader [rate] [workers] [manifest]`.

`rate` is in CPU time. `workers` is in wall time, so it needs two idle cores.
The caches have the rows of a real run, and random tensors of the real models' sizes.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from benchmarks.measure import cost_of, make_clip, print_row, run_parts
from latentprep import TrainingLoader

Row = dict[str, Any]
Clock = Callable[[], float]

MODES: tuple[Literal["mean", "sample"], ...] = ("mean", "sample")
BATCH_SIZE = 2
CACHE_BYTES = 200e6  # well over the processor's caches
MANY_ROWS = 1_000_000
CAPTION = (
    "A slow pan over a harbour at dawn, with gulls above the masts and mist on the water. " * 3
)


@dataclass(frozen=True)
class Model:
    shape: tuple[int, int, int]  # frames, height, width
    channels: int
    stored_tokens: int
    max_tokens: int
    width: int
    pooled: int = 0


MODELS = {
    "Demo 17x96x128": Model((17, 96, 128), 16, 226, 226, 512),
    "SD 1.5 512x512": Model((1, 512, 512), 4, 77, 77, 768),
    "SDXL 1024x1024": Model((1, 1024, 1024), 4, 77, 77, 2048, pooled=1280),
    "Flux 1024x1024": Model((1, 1024, 1024), 16, 512, 512, 4096, pooled=768),
    "CogVideoX 49x480x720": Model((49, 480, 720), 16, 226, 226, 4096),
    "Wan 81x480x832": Model((81, 480, 832), 16, 64, 512, 4096),
}
SMALL = Model((49, 64, 64), 16, 8, 8, 8)


@cache
def real_run() -> tuple[Row, Row]:
    """Return the dataset_info.json and the row that the main job writes for one clip."""
    with TemporaryDirectory() as folder:
        clips, out = Path(folder, "clips"), Path(folder, "out")
        clips.mkdir()
        make_clip(clips / "harbour.mp4", "32x32").with_suffix(".txt").write_text(CAPTION)
        flags = "-m latentprep prepare --model_id demo --device cpu --save_latents_and_embeddings"
        flags += " --height_buckets 32 --width_buckets 32"
        command = [
            sys.executable,
            *flags.split(),
            "--data_root",
            str(clips),
            "--output_dir",
            str(out),
        ]
        subprocess.run(command, check=True, capture_output=True)
        info, row = ((out / name).read_text() for name in ("dataset_info.json", "data.jsonl"))
    return json.loads(info), json.loads(row)


def write_cache(root: Path, model: Model, count: int | None = None) -> list[Row]:
    info, row = real_run()
    frames, height, width = model.shape
    moments = torch.randn(2 * model.channels, (frames + 3) // 4, height // 8, width // 8).bfloat16()
    text = torch.randn(model.stored_tokens, model.width).bfloat16()
    values: Row = {"video_latent": moments, "prompt_embed": text}
    if model.pooled:
        values["prompt_extras"] = {"pooled": torch.randn(model.pooled).bfloat16()}
    info["latents"]["channels"] = model.channels
    info["text"] |= {"max_tokens": model.max_tokens, "width": model.width}
    info["text"] |= {
        "padding_stored": len(text) == model.max_tokens,
        "has_extras": model.pooled > 0,
    }
    root.mkdir()
    (root / "dataset_info.json").write_text(json.dumps(info))
    metadata = row["metadata"] | {"num_frames": frames, "height": height, "width": width}
    rows = []
    for number in range(count or int(CACHE_BYTES / (moments.nbytes + text.nbytes)) // 2 * 2):
        paths = {field: f"{field}s/harbour-{number:016}.pt" for field in values}
        for field, value in values.items():
            (root / paths[field]).parent.mkdir(exist_ok=True)
            torch.save(value, root / paths[field])
        rows.append(row | paths | {"metadata": metadata})
    write_rows(root, rows)
    return rows


def write_rows(root: Path, rows: Iterable[Row]) -> None:
    with (root / "data.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def bare_loop(root: Path, rows: list[Row]) -> Iterator[list[Any]]:
    for row in rows:
        fields = ("video_latent", "prompt_embed", "prompt_extras")
        yield [torch.load(root / row[field], weights_only=True) for field in fields if row[field]]


def batching_loop(root: Path, rows: list[Row], model: Model) -> Iterator[Any]:
    """The least that a trainer must add to the bare loop: scale, pad and stack."""
    samples = bare_loop(root, rows)
    while batch := list(islice(samples, BATCH_SIZE)):
        padding = (0, 0, 0, model.max_tokens - model.stored_tokens)
        yield (
            torch.stack([sample[0].chunk(2)[0] for sample in batch]).float() * 0.7,
            torch.stack([torch.nn.functional.pad(sample[1], padding) for sample in batch]),
        )


def least_seconds(passes: dict[str, Callable[[], Iterable[Any]]], clock: Clock) -> dict[str, float]:
    """Take turns, so that a busy moment of the machine hits all alike."""
    least = dict.fromkeys(passes, float("inf"))
    for _ in range(7):
        for name, one_pass in passes.items():
            start = clock()
            for _ in one_pass():
                pass
            least[name] = min(least[name], clock() - start)
    return least


def one_epoch(loader: TrainingLoader) -> Iterator[Any]:
    yield from islice(loader, len(loader))
    loader.close()  # so that no pass starts with batches that were read during another


def rate(folder: Path, num_workers: int, clock: Clock) -> None:
    torch.set_num_threads(1)
    for name, model in MODELS.items():
        rows = write_cache(root := folder / name, model)
        passes: dict[str, Callable[[], Iterable[Any]]] = {
            "bare": partial(bare_loop, root, rows),
            "batching": partial(batching_loop, root, rows, model),
        }
        for latents in MODES:
            loader = TrainingLoader(root, BATCH_SIZE, latents=latents, num_workers=num_workers)
            passes[latents] = partial(one_epoch, loader)
        seconds = least_seconds(passes, clock)
        for ours, baseline in (("mean", "bare"), ("mean", "batching"), ("sample", "bare")):
            print_row(
                f"{name}, {ours}, {num_workers} workers, against the {baseline} loop",
                *(f"{len(rows) / seconds[one]:.0f} samples/s" for one in (baseline, ours)),
                f"{seconds[baseline] / seconds[ours]:.2f}x",
            )


def parse_rows(root: Path, count: int) -> list[Row]:
    with (root / "data.jsonl").open("rb") as file:
        return [json.loads(line) for line in islice(file, count)]


def first_batch(root: Path, num_workers: int = 0) -> None:
    next(TrainingLoader(root, BATCH_SIZE, num_workers=num_workers))


def manifest(folder: Path) -> None:
    rows = write_cache(root := folder / "cache", SMALL, count=16)
    settings = [{"repeats": 1 + n % 4 / 2, "batch_id": f"set {n}"} for n in range(100)]
    write_rows(
        root,
        (
            rows[n % 16] | {"id": f"harbour-{n:016}", "training": settings[n % 100]}
            for n in range(MANY_ROWS)
        ),
    )
    # A tenth, since all the parsed rows would need more memory than some machines have.
    parsed, ours = (
        cost_of(partial(parse_rows, root, MANY_ROWS // 10), 1),
        cost_of(partial(first_batch, root), 1),
    )
    with_workers = cost_of(partial(first_batch, root, 4), 1)
    size = f"{MANY_ROWS:,} rows ({(root / 'data.jsonl').stat().st_size / 1e9:.1f} GB)"
    for work, theirs, mine, unit in (
        (f"Open {size}, to the first batch", 10 * parsed.cpu_seconds, ours.cpu_seconds, "s"),
        ("Its peak memory", 10 * parsed.peak_megabytes, ours.peak_megabytes, "MB"),
        ("With 4 workers, against none", ours.peak_megabytes, with_workers.peak_megabytes, "MB"),
    ):
        print_row(work, f"{theirs:.1f} {unit}", f"{mine:.1f} {unit}", f"{theirs / mine:.1f}x")


if __name__ == "__main__":
    run_parts(
        {
            "rate": partial(rate, num_workers=0, clock=time.process_time),
            "workers": partial(rate, num_workers=2, clock=time.perf_counter),
            "manifest": manifest,
        }
    )
