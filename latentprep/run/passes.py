"""What every rank does: probe files, encode captions, then encode clips."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from latentprep.errors import Reason, Rejected, RunError
from latentprep.media.info import Source
from latentprep.media.write import mp4_bytes, png_bytes
from latentprep.models.family import Model, PixelEncoder, TextEncoder
from latentprep.plan.clip import Shape
from latentprep.run.hardware import Cores
from latentprep.run.options import Options
from latentprep.run.progress import Stopwatch
from latentprep.run.ranks import Ranks
from latentprep.run.tasks import DecodedClip, SourceTask, decode_source, probe_file
from latentprep.run.workers import WorkerPool
from latentprep.run.writers import WriterPool

PROBES, CAPTIONS, CLIPS = "probing", "captions", "clips"  # the task queues, and their stages

_MAX_OPEN_BATCHES = 8


@dataclass(kw_only=True)
class RankReport:
    failures: dict[str, Rejected] = field(default_factory=dict)  # by the key that was not made
    seconds: dict[str, float] = field(default_factory=dict)
    bytes_written: int = 0


def probe_files(ranks: Ranks, cores: Cores) -> dict[Path, Source | Rejected]:
    pool = WorkerPool(
        probe_file,
        partial(ranks.claim, PROBES),
        num_workers=cores.decode_workers,
        capacity=16,
        check=ranks.check,
    )
    probes = {}
    with pool as results:
        for path, result in results:
            probes[path] = result
            ranks.add(PROBES, 1)
    return probes


@dataclass(kw_only=True)
class Encoding:
    """One rank's two passes. A model is loaded only once there is something for it to do."""

    options: Options
    model: Model | None
    device: torch.device
    ranks: Ranks
    cores: Cores
    writers: WriterPool
    stopwatch: Stopwatch
    failures: dict[str, Rejected] = field(default_factory=dict)

    def encode_captions(self) -> None:
        encode: TextEncoder | None = None
        while batch := self.ranks.claim(CAPTIONS):
            assert self.model
            with self.stopwatch.time("loading models"):
                encode = encode or self.model.load_text_encoder(self.device)
            with self.stopwatch.time("text encoder"):
                encoded = encode(list(batch.values()))
            for key, text in zip(batch, encoded, strict=True):
                self._save_if_finite(key, text.embedding_SD, "embedding", text.num_tokens)
            self.ranks.add(CAPTIONS, len(batch))
        if encode:  # make room for the VAE
            del encode
            gc.collect()
            torch.cuda.empty_cache()

    def encode_clips(self) -> None:
        pool = WorkerPool(
            partial(decode_source, threads=self.cores.decode_threads),
            partial(self.ranks.claim, CLIPS),
            num_workers=self.cores.decode_workers,
            capacity=self.options.batch_size,
            check=self._check,
        )
        with pool as results:
            clips = self._accepted(self.stopwatch.time_waits("waiting for frames", results))
            for batch in _batch_by_shape(clips, self.options.batch_size):
                self._encode_batch(batch)
                self.ranks.add(CLIPS, len(batch))

    def _check(self) -> None:
        self.writers.check()
        self.ranks.check()

    def _accepted(
        self, results: Iterable[tuple[SourceTask, DecodedClip | Rejected]]
    ) -> Iterator[DecodedClip]:
        awaited: dict[int, set[int]] = {}  # positions, for each task under way
        for task, result in results:
            if id(task) not in awaited:
                awaited[id(task)] = set(range(len(task.jobs)))
            positions = awaited[id(task)]
            if isinstance(result, Rejected):
                files = (file for position in positions for file in task.jobs[position].files)
                self.failures.update((file.key, result) for file in files)
                self.ranks.add(CLIPS, len(positions))
                positions.clear()
            else:
                positions.remove(result.position)
                yield result
            if not positions:
                del awaited[id(task)]

    def _encode_batch(self, batch: list[DecodedClip]) -> None:
        clips, first_frames = {}, {}
        for decoded in batch:
            pixels_FHWC = decoded.pixels_FHWC
            for file in decoded.job.files:
                match file.kind:
                    case "video":
                        mp4 = partial(mp4_bytes, pixels_FHWC, decoded.job.video_fps)
                        self.writers.save(file.key, ".mp4", mp4)
                    case "image":
                        self.writers.save(file.key, ".png", partial(png_bytes, pixels_FHWC[0]))
                    case "video_latent":
                        clips[file.key] = pixels_FHWC
                    case "image_latent":
                        first_frames[file.key] = pixels_FHWC[:1]
        for pixels_by_key in filter(None, (clips, first_frames)):
            moments_BCFHW = self._run_vae(list(pixels_by_key.values()))
            for key, moments_CFHW in zip(pixels_by_key, moments_BCFHW, strict=True):
                self._save_if_finite(key, moments_CFHW, "latent")

    @cached_property
    def _vae(self) -> PixelEncoder:
        assert self.model
        with self.stopwatch.time("loading models"):
            return self.model.load_vae(self.device)

    def _run_vae(self, clips: list[NDArray[np.uint8]]) -> torch.Tensor:
        encode = self._vae
        try:
            with self.stopwatch.time("VAE"):
                return encode(to_device(clips, self.device)).cpu()
        except torch.cuda.OutOfMemoryError as error:
            frames, height, width, _ = clips[0].shape
            raise RunError(
                f"{self.device} has too little memory for {len(clips)} clips of "
                f"{frames}x{height}x{width}. Lower --batch_size, use --dtype bf16, or add "
                "--use_tiling, which changes the latents."
            ) from error

    def _save_if_finite(
        self, key: str, tensor: torch.Tensor, kind: str, num_tokens: int | None = None
    ) -> None:
        if tensor.isfinite().all():
            self.writers.save_tensor(key, tensor, num_tokens)
        else:
            fix = (
                "Use --dtype bf16."
                if self.options.dtype == "fp16"
                else "Check the model's weights."
            )
            message = f"its {kind} has a NaN or an infinity in {self.options.dtype}. {fix}"
            self.failures[key] = Rejected(message, Reason.NON_FINITE)


def to_device(clips: list[NDArray[np.uint8]], device: torch.device) -> torch.Tensor:
    """Turn uint8 [F, H, W, 3] clips into float32 [B, 3, F, H, W] in [-1, 1], on the device."""
    shape = (len(clips), *clips[0].shape)
    pixels_BFHWC = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(clips, out=pixels_BFHWC.numpy())
    pixels_BFHWC = pixels_BFHWC.to(device, non_blocking=device.type == "cuda")
    return pixels_BFHWC.permute(0, 4, 1, 2, 3).float().div_(127.5).sub_(1)


def _batch_by_shape(clips: Iterable[DecodedClip], batch_size: int) -> Iterator[list[DecodedClip]]:
    """Clips come in bucket order, but workers finish out of turn, so a few batches stay open."""
    batches: dict[Shape, list[DecodedClip]] = {}
    for clip in clips:
        shape = clip.job.clip.shape
        batches.setdefault(shape, []).append(clip)
        if len(batches[shape]) == batch_size:
            yield batches.pop(shape)
        elif len(batches) > _MAX_OPEN_BATCHES:
            yield batches.pop(next(iter(batches)))
    yield from batches.values()
