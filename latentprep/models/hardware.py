"""This rank's device, and its share of the machine's cores."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from latentprep.core.errors import UsageError

_MAX_DEFAULT_WORKERS = 16  # each holds a clip in memory
_MIN_WRITERS, _MAX_WRITERS = 4, 12  # even on one core, as they also wait for the disk


@dataclass(frozen=True, kw_only=True, slots=True)
class Cores:
    torch_threads: int
    decode_workers: int
    decode_threads: int  # in each worker
    writers: int


def choose_device(name: str, local_rank: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UsageError("--device mps: torch finds no Apple GPU here. Use --device cpu.")
    if device.type not in ("cuda", "xpu"):
        return device
    backend = getattr(torch, device.type)
    count = backend.device_count()
    # A scheduler may show each task its own GPU and no other.
    index = device.index if ":" in name else 0 if count == 1 else local_rank
    if index >= count:
        raise UsageError(
            f"--device {name}: local rank {local_rank} needs GPU {index}, but torch finds "
            f"{count} here. {'Start fewer ranks, or use' if count else 'Use'} --device cpu."
        )
    backend.set_device(index)
    return torch.device(device.type, index)


def describe_device(device: torch.device) -> str:
    if device.type not in ("cuda", "xpu"):
        return str(device)
    return f"{device} ({getattr(torch, device.type).get_device_name(device)})"


def share_cores(num_cores: int, local_ranks: int, workers: int | None, threads: int) -> Cores:
    """Fill in what the user left open. Decoders that are ahead sleep, so they overlap torch."""
    share = max(1, num_cores // local_ranks)
    if workers is None:
        workers = min(share, _MAX_DEFAULT_WORKERS)
    return Cores(
        torch_threads=share,
        decode_workers=workers,
        decode_threads=threads or min(8, max(1, share // max(1, workers))),
        writers=min(max(share, _MIN_WRITERS), _MAX_WRITERS),
    )


def use_threads(count: int) -> None:
    """Undo torchrun's one thread a rank, but keep a count that the user chose."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    if chosen is None or (chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ):
        torch.set_num_threads(count)


def count_cores() -> int:
    """Count the cores that this process may use, which in a container is not all of them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return min(count or 1, math.ceil(int(quota) / int(period))) if quota != "max" else count or 1
