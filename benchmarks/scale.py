"""How time and memory grow: python -m benchmarks.scale [PART...]"""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from functools import partial
from itertools import repeat
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil
from PIL import Image

from benchmarks.measure import make_clip, print_pair, run_parts
from latentprep.core.location import Location
from latentprep.engine.decode_pool import WorkerPool
from latentprep.engine.tasks import ClipJob, DecodedClip, SourceTask, decode_source
from latentprep.media.clips import Excerpt
from latentprep.media.probe import probe
from latentprep.plan.clip import plan_clips
from latentprep.plan.geometry import COGVIDEOX
from latentprep.plan.keys import Artifact
from latentprep.plan.kinds import VIDEO_LATENT
from latentprep.plan.settings import resolve

_CAPTION = "A slow pan along violet hills at dawn, with mist in the valley and birds overhead. " * 3
_FLAGS = (
    "--model_id demo --save_latents_and_embeddings --device cpu --fan_out "
    "--height_buckets 16 --width_buckets 16 --frame_buckets 49"
)
_HOLLOW_FLAGS = "--dataloader_num_workers 0 --num_artifact_workers 1"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def write_inputs(root: Path, count: int, *, pictures: bool) -> Path:
    """List distinct files, each with its own caption of 250 characters."""
    root.mkdir()
    with (root / "metadata.jsonl").open("w") as table:
        for number in range(count):
            name = f"{number // 1000}/{number:08}{'.png' if pictures else '.mp4'}"
            (root / name).parent.mkdir(exist_ok=True)
            if pictures:
                Image.frombytes("RGB", (16, 16), Random(number).randbytes(768)).save(root / name)
            else:
                (root / name).touch()
            print(json.dumps({"video": name, "caption": f"{number} {_CAPTION}"}), file=table)
    return root


def run_ranks(mode: str, root: Path, flags: str = "", num_ranks: int = 1) -> list[Cost]:
    command = [sys.executable, "-m", "benchmarks.trivial", mode, *f"{_FLAGS} {flags}".split()]
    command += [f"--data_root={root}", "--dataset_file=metadata.jsonl", f"--output_dir={root}-out"]
    processes = [
        subprocess.Popen(command, env=os.environ | place, stdout=subprocess.PIPE, text=True)
        for place in _places(num_ranks)
    ]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes) or " 0 rejected" not in outputs[0]:
        raise SystemExit("".join(outputs))
    print(outputs[0], file=sys.stderr)
    return [Cost(*json.loads(output.splitlines()[-1])) for output in outputs]


def _places(num_ranks: int) -> list[dict[str, str]]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    return [meeting | {"RANK": str(n), "WORLD_SIZE": str(num_ranks)} for n in range(num_ranks)]


def measure_growth(folder: Path) -> None:
    small, large = (
        run_ranks("real", write_inputs(folder / str(count), count, pictures=True))[0]
        for count in (2_000, 20_000)
    )
    print_pair("2,000 samples, then 20,000", "s", small.seconds, large.seconds)
    print_pair("2,000 samples, then 20,000", "Peak MB", small.megabytes, large.megabytes)


def measure_rerun(folder: Path) -> None:
    root = write_inputs(folder / "clips", 100_000, pictures=False)
    (first,), (again,) = run_ranks("hollow", root, _HOLLOW_FLAGS), run_ranks("real", root)
    print_pair("100,000 hollow samples, then their rerun", "s", first.seconds, again.seconds)
    print_pair(
        "100,000 hollow samples, then their rerun", "Peak MB", first.megabytes, again.megabytes
    )
    table = root / "metadata.jsonl"
    table.write_text(table.read_text().replace("violet", "green", 1))
    (edited,) = run_ranks("real", root)
    print_pair(
        "100,000 hollow samples, then one edited caption", "s", first.seconds, edited.seconds
    )


def measure_million(folder: Path) -> None:
    few, many = (
        run_ranks(
            "hollow",
            write_inputs(folder / str(count), count, pictures=False),
            f"{_HOLLOW_FLAGS} --no_save_videos",
            num_ranks=2,
        )
        for count in (1_000, 1_000_000)
    )
    label = "1,000 hollow samples, then 1,000,000"
    print_pair(label, "Peak MB of rank 0", few[0].megabytes, many[0].megabytes)
    print_pair(label, "Peak MB of rank 1", few[1].megabytes, many[1].megabytes)


def _task(folder: Path, size: str) -> SourceTask:
    source = probe(Location(make_clip(folder / "clip.mp4", size, frames=60)))
    flags = ("height_buckets", (128,)), ("width_buckets", (192,))
    (clip,) = plan_clips(source.info, resolve(COGVIDEOX, None, flags), seed="")
    files = (Artifact(VIDEO_LATENT, "0" * 32, pixels=(Excerpt(source, clip, "pyav"),)),)
    return SourceTask(source, "pyav", (ClipJob(clip, files, Fraction(8)),))


def measure_worker(folder: Path) -> None:
    tasks, sizes = repeat(_task(folder, "640x360"), 500), []
    work = partial(decode_source, threads=1)
    pool = WorkerPool(
        work, lambda: next(tasks, None), num_workers=1, capacity=1, check=lambda: None
    )
    with pool as results:
        for _, result in results:
            assert isinstance(result, DecodedClip)
            if workers := [p for p in psutil.Process().children() if "serve" in str(p.cmdline())]:
                sizes.append(workers[0].memory_info().rss / 1e6)
    print_pair("A decode worker after 50 clips, then 500", "Peak MB", max(sizes[:50]), max(sizes))


def measure_claims(folder: Path) -> None:
    claim = partial(_claim, task=_task(folder, "64x64"), count=40_000)
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        counts, seconds = zip(*pool.map(claim, _places(8)), strict=True)
    print_pair(
        "What 8 ranks can claim, then what 1,024 GPUs need",
        "Claims a second",
        sum(counts) / max(seconds),
        1024,
    )


def _claim(place: dict[str, str], task: SourceTask, count: int) -> tuple[int, float]:
    """Make the requests that a rank makes for each source: its claim, and its progress."""
    from latentprep.engine.ranks import Ranks

    os.environ.update(place)
    ranks, claimed = Ranks(), 0
    if ranks.is_leader:
        ranks.offer("clips", repeat(task, count))
    start = time.perf_counter()
    while ranks.claim("clips"):
        ranks.add("clips", 1)
        claimed += 1
    seconds = time.perf_counter() - start
    ranks.leave()
    return claimed, seconds


if __name__ == "__main__":
    run_parts(
        {
            "growth": measure_growth,
            "worker": measure_worker,
            "claims": measure_claims,
            "rerun": measure_rerun,
            "million": measure_million,
        },
        ("First", "Second"),
    )
