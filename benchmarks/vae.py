"""Our VAE encoders against diffusers', on real-size VAEs with seeded weights.

python -m benchmarks.vae [clips] [stills] [heads] [others] [large]    on the CPU, in fp32
python -m benchmarks.vae cuda                                         on a GPU, in bf16
python -m benchmarks.vae rehearsal                                    one small case, on the CPU
"""

import gc
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import diffusers
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import print_row, status_megabytes
from latentprep.models.devices import Copier
from latentprep.models.fast.encoder import Encoder, FastEncoder
from latentprep.models.fast.layers import Conv
from latentprep.models.fast.winograd import Winograd
from latentprep.models.pixels import Vae

T = TypeVar("T")

KL = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}


@dataclass(frozen=True)
class Case:
    name: str  # of the class, after AutoencoderKL
    lengths: tuple[int, ...]
    size_hw: tuple[int, int]
    device: str = "cpu"
    compile: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device == "cpu" else torch.bfloat16

    def __str__(self) -> str:
        shape = "x".join(map(str, ["+".join(map(str, self.lengths)), *self.size_hw]))
        return f"{self.name or 'AutoencoderKL'} {shape}" + ", compiled" * self.compile


PARTS = {
    "clips": [Case(name, (17,), (64, 96)) for name in ("CogVideoX", "Wan", "HunyuanVideo")],
    "stills": [Case(name, (1,), (256, 256)) for name in ("CogVideoX", "Wan", "QwenImage")],
    "heads": [Case("Wan", (17, 33, 49), (64, 96))],
    "others": [Case("LTXVideo", (17,), (192, 256)), Case("", (1,), (256, 256))],
    "large": [Case("Wan", (9,), (192, 320))],
    "cuda": [
        Case(name, (length,), size_hw, "cuda", compiled)
        for compiled in (False, True)  # last, as these are the first to miss a time limit
        for name, length, size_hw in (("CogVideoX", 49, (480, 720)), ("Wan", 81, (480, 832)))
    ],
    "rehearsal": [Case("Wan", (5,), (32, 48))],
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # at the peak, above the loaded weights
    moments: np.ndarray[Any, Any]
    transformed_megabytes: float = 0


@dataclass
class SeededEncoder:
    """Weights for the encoder alone. Memory is counted from when they are loaded."""

    device: str
    identity: str = "seeded"
    _idle: float = field(default=0, init=False)

    def load(self, network_class: Any, dtype: torch.dtype, device: object = None) -> Any:
        vae = _on_meta(network_class).to_empty(device=self.device)
        torch.manual_seed(0)
        for name, weight in vae.named_parameters():
            if weight.squeeze().ndim > 1:
                weight.uniform_(-1, 1).mul_(weight[0].numel() ** -0.5)
            else:
                weight.uniform_(-0.1, 0.1).add_(not name.endswith("bias"))
        torch.nn.Module.to(vae, dtype)
        if self.device == "cpu":
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        else:
            torch.cuda.reset_peak_memory_stats()
        self._idle = self.peak_megabytes()
        return vae

    def peak_megabytes(self) -> float:
        if self.device == "cpu":
            return status_megabytes("VmHWM") - self._idle
        return torch.cuda.max_memory_allocated() / 1e6 - self._idle


def _on_meta(network_class: Any) -> Any:
    with torch.device("meta"):
        vae = network_class(**KL if network_class is diffusers.AutoencoderKL else {})
    vae.decoder = torch.nn.Identity()
    return vae.eval().requires_grad_(False)


def _class_of(case: Case) -> Any:
    return getattr(diffusers, f"AutoencoderKL{case.name}")


def _pixels(case: Case) -> np.ndarray[Any, Any]:
    shape = max(case.lengths), *case.size_hw, 3
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def _timed(work: Callable[[], T], device: str) -> tuple[float, T]:
    """Return the least time of three calls, or on the CPU of as many as start within 5 s."""
    clock, seconds = time.process_time if device == "cpu" else time.perf_counter, list[float]()
    while len(seconds) < 3 and (device != "cpu" or sum(seconds) < 5):
        start = clock()
        result = work()
        seconds.append(clock() - start)
    return min(seconds), result


@torch.inference_mode()
def stock_cost(case: Case) -> Cost:
    weights, pixels = SeededEncoder(case.device), _pixels(case)
    encoder = Encoder(weights.load(_class_of(case), case.dtype))
    copier = Copier(torch.device(case.device))

    def work() -> torch.Tensor:
        clips = (copier.upload([pixels[:n]]).to(case.dtype).contiguous() for n in case.lengths)
        return torch.cat([encoder.encode(clip)[0].cpu() for clip in clips], 1)

    seconds, moments = _timed(work, case.device)
    return Cost(seconds, weights.peak_megabytes(), moments.float().numpy())


def our_cost(case: Case) -> Cost:
    weights, pixels = SeededEncoder(case.device), _pixels(case)
    vae = Vae(
        class_name=_class_of(case).__name__,
        weights=weights,
        dtype="float32" if case.device == "cpu" else "bfloat16",
        tiling=False,
        slicing=False,
        compile=case.compile,
    )
    encode = vae.load(torch.device(case.device), case.dtype)
    if not isinstance(encode.encoder, FastEncoder):
        raise SystemExit(f"{case}: the fast encoder failed its self-check.")
    encode(
        [pixels[:17]], min(17, len(pixels))
    )  # transforms the weights, as a job's first clip does
    seconds, results = _timed(lambda: encode([pixels], *case.lengths), case.device)
    moments = torch.cat([result["moments"] for result in results], 1)
    return Cost(
        seconds, weights.peak_megabytes(), moments.float().numpy(), _transformed_bytes() / 1e6
    )


def _transformed_bytes() -> int:
    """Count the Winograd weights and the first frame's 2D weights in this process."""
    tensors: list[torch.Tensor] = []
    for layer in gc.get_objects():
        if type(layer) is Winograd:
            tensors += layer.transformed.values()
        elif type(layer) is Conv and (first := vars(layer).get("_convolve_first")):
            tensors.append(first.weight)
    return sum(tensor.nbytes for tensor in tensors)


def stock_flops(case: Case) -> int:
    encoder = Encoder(_on_meta(_class_of(case)))
    with FlopCounterMode(display=False) as counter:
        for length in case.lengths:
            encoder.encode(torch.empty(1, 3, length, *case.size_hw, device="meta"))
    return int(counter.get_total_flops())


def convolution_peak(case: Case) -> float:
    """Return the FLOP/s of one large channels-last convolution."""
    side = 48 if case.device == "cpu" else 480
    x, weight = (
        torch.randn(shape, device=case.device, dtype=case.dtype).movedim(4, 1)
        for shape in ((1, 6, side + 2, side + 2, 256), (256, 3, 3, 3, 256))
    )
    torch.backends.cudnn.benchmark = True
    seconds, _ = _timed(lambda: torch.conv3d(x, weight)[0, 0, 0, 0, 0].item(), case.device)
    return 2 * weight.numel() * 4 * side**2 / seconds


def _alone(work: Callable[[Case], T], case: Case) -> T:
    """Run in a fresh process, on one thread."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["latentprep.models.pixels", "diffusers.models.autoencoders"])
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as process:
        return process.submit(work, case).result()


def main(parts: list[str]) -> None:
    if unknown := set(parts) - PARTS.keys():
        raise SystemExit(f"{', '.join(unknown)}: no such part. Use any of {', '.join(PARTS)}.")
    if "cuda" in parts and not torch.cuda.is_available():
        raise SystemExit("The part cuda needs a GPU, and torch finds none.")
    titles = "Work", "diffusers", "latentprep", "Ratio", "Share of peak", "Peak MB", "Error"
    print_row(*titles)
    print_row(*["---"] * len(titles))
    peaks: dict[str, float] = {}
    baselines: dict[Case, Cost] = {}
    for case in (case for part in parts for case in PARTS[part]):
        peak = peaks[case.device] = peaks.get(case.device) or _alone(convolution_peak, case)
        plain = replace(case, compile=False)
        stock = baselines[plain] = baselines.get(plain) or _alone(stock_cost, plain)
        ours, least_seconds = _alone(our_cost, case), _alone(stock_flops, case) / peak
        error = np.linalg.norm(ours.moments - stock.moments) / np.linalg.norm(stock.moments)
        working = ours.megabytes - ours.transformed_megabytes
        print_row(
            str(case),
            f"{stock.seconds:.2f} s",
            f"{ours.seconds:.2f} s",
            f"{stock.seconds / ours.seconds:.1f}x",
            f"{least_seconds / stock.seconds:.0%}, {least_seconds / ours.seconds:.0%}",
            f"{stock.megabytes:.0f}, {working:.0f} + {ours.transformed_megabytes:.0f}",
            f"{error:.0e}",
        )
    for device, peak in peaks.items():
        name = torch.cuda.get_device_name() if device == "cuda" else "one CPU thread"
        print(f"\nThe convolution peak of {name} is {peak / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main(sys.argv[1:] or [part for part in PARTS if part not in ("cuda", "rehearsal")])
