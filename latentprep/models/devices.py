"""What differs between devices: copies, kernel settings, and running out of memory."""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentprep.core.hashing import digest

Pixels = NDArray[np.uint8]  # sRGB, [F, H, W, 3]

CPU = torch.device("cpu")

_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")


class Copier:
    """Moves batches to a device and results back. On CUDA each way has a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = [torch.cuda.Stream(device) for _ in range(2 * (device.type == "cuda"))]

    def upload(self, clips: Sequence[Pixels]) -> Tensor:
        """Turn clips into float32 [B, 3, F, H, W] in [-1, 1]. They travel as uint8."""
        shape = (len(clips), *clips[0].shape)
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=bool(self._streams))
        np.stack(clips, out=staged.numpy())
        if self._streams:
            stream, compute = self._streams[0], torch.cuda.current_stream(self._device)
            with torch.cuda.stream(stream):
                pixels_BFHWC = staged.to(self._device, non_blocking=True)
            compute.wait_stream(stream)
            pixels_BFHWC.record_stream(compute)
        else:
            pixels_BFHWC = staged.to(self._device)
        return pixels_BFHWC.permute(0, 4, 1, 2, 3).float().div_(127.5).sub_(1)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Queue copies to the CPU, and return what waits for them."""
        if not self._streams:
            return lambda: [tensor.cpu() for tensor in tensors]
        stream = self._streams[1]
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        for tensor in tensors:
            tensor.record_stream(stream)
        arrival = stream.record_event()

        def wait() -> list[Tensor]:
            arrival.synchronize()
            return copies

        return wait


@contextmanager
def kernel_flags(device: torch.device, *, tf32: bool, autotune: bool) -> Iterator[None]:
    """TF32 is for convolutions alone, as it is by default in torch."""
    if device.type != "cuda":
        yield
        return
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, cudnn.benchmark, matmul.allow_tf32
    cudnn.allow_tf32, cudnn.benchmark, matmul.allow_tf32 = tf32, autotune, False
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.benchmark, matmul.allow_tf32 = before


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Time `work`, with all that it queues on the device and nothing that was queued before."""
    backend = torch.get_device_module(device)
    backend.synchronize()
    start = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - start


def release_memory() -> None:
    """Hand back what is no longer in use, such as the tensors in a failed call's traceback."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.xpu.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def turn_on_this_node() -> filelock.BaseFileLock:
    """Return a lock for a user's ranks and jobs on this machine. A dead one's blocks nobody."""
    return filelock.FileLock(Path(tempfile.gettempdir(), f"latentprep-{digest(str(Path.home()))}"))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    # On the CPU, on Apple's GPUs and inside cuDNN and cuBLAS, torch has no class for it.
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


def found_no_kernel(error: BaseException) -> bool:
    """torch says the same whether cuDNN has no kernel, or each ran out of memory in its turn."""
    return "unable to find an engine" in str(error)


def is_shortage(error: BaseException) -> bool:
    """Say whether a smaller batch might pass."""
    return is_out_of_memory(error) or found_no_kernel(error)
