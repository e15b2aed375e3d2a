"""Choose what encodes a batch: the fastest back end that has matched diffusers on this machine."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from latentprep.models.devices import found_no_kernel, is_out_of_memory, kernel_flags, seconds_of
from latentprep.models.fast.backends.base import Backend
from latentprep.models.fast.backends.torch import TorchBackend
from latentprep.models.fast.backends.winograd import WinogradBackend
from latentprep.models.fast.check import (
    TOLERANCES,
    Disagreement,
    NoReference,
    Reference,
    in_float32,
    probe,
)
from latentprep.models.fast.encoder import FastEncoder, VaeEncoder, use_channels_last
from latentprep.models.fast.registry import Build

logger = logging.getLogger(__name__)

_TIMED_RUNS = 2
_WAYS_ON = {
    "triton": "It goes on without Triton, as --kernels torch would.",
    "compiled torch": "It goes on without torch.compile, as --compile off would.",
    "torch": "Unless Triton's kernels run, the latents come from diffusers' slower one, as with "
    "--stock_encoder.",
}


class Choice:
    """Checks each back end on small probes, and in a long job on the first batch of each size.

    There `auto` also times them. Without a `build`, or once all have failed, diffusers encodes.
    """

    def __init__(
        self,
        vae: Any,
        build: Build | None,
        device: torch.device,
        dtype: torch.dtype,
        *,
        kernels: Literal["auto", "torch", "triton"],
        compiles: bool,
        is_long_job: bool,
        tf32: bool,
    ) -> None:
        self._vae, self._build, self._device, self._dtype = vae, build, device, dtype
        self._kernels, self._is_long_job, self._tf32 = kernels, is_long_job, tf32
        self._will_compile = compiles
        self._torch = (
            WinogradBackend if (device.type, dtype) == ("cpu", torch.float32) else TorchBackend
        )
        self._stock = VaeEncoder(vae)
        self._proven: dict[str, FastEncoder] = {}  # by back end, the likely fastest first
        self._winners: dict[tuple[bool, int], str] = {}  # by size class
        self._probe: tuple[Tensor, Reference] | None = None
        self._announced: VaeEncoder | None = None
        if build:
            use_channels_last(vae)
            self._admit_backends()
        elif kernels != "auto":
            logger.warning("--kernels %s has no effect, as this VAE has no fast encoder.", kernels)

    @property
    def encoder(self) -> VaeEncoder:
        """Return what encodes where no timing says otherwise."""
        return next(iter(self._proven.values()), self._stock)

    def encode_lengths(self, pixels_BCTHW: Tensor, lengths: tuple[int, ...]) -> list[Tensor]:
        if self._will_compile and "torch" in self._proven:
            self._compile(pixels_BCTHW, lengths)
        size = _size_class(pixels_BCTHW)
        if self._is_long_job and self._winners.get(size) not in self._proven and self._proven:
            results = self._hold_trial(pixels_BCTHW, lengths)
            if results is not None:
                return results
        encoder = self._proven.get(self._winners.get(size, "")) or self.encoder
        self._announce(encoder)
        return self._run(encoder, pixels_BCTHW, lengths)

    def _admit_backends(self) -> None:
        try:
            if self._kernels == "triton" or (self._kernels == "auto" and self._is_long_job):
                with self._dropping("triton"):
                    if backend := self._triton():
                        self._admit(backend)
            with self._dropping("torch"):
                self._admit(self._torch())
        except NoReference:
            logger.info("The VAE's self-check is not finite in %s.", self._dtype)

    def _triton(self) -> Backend | None:
        if find_spec("triton") is None:
            lack = "Triton is not installed"
        else:
            from latentprep.models.fast.backends.triton import TritonBackend, runs_on

            if runs_on(self._device):
                return TritonBackend()
            lack = f"they need a CUDA device, or on {self._device} TRITON_INTERPRET=1"
        level = logging.WARNING if self._kernels == "triton" else logging.INFO
        logger.log(level, "Triton's kernels are not used, as %s.", lack)
        return None

    @torch.inference_mode()
    def _admit(
        self, backend: Backend, warm_up: Callable[[VaeEncoder], object] | None = None
    ) -> None:
        assert self._build
        encoder = self._build(self._vae, backend)
        if warm_up:
            warm_up(encoder)
        lengths = encoder.probe_lengths
        if self._probe is None:
            # A second clip tests the steps between clips, and steadies a ratio of errors.
            clips = 1 if self._torch is WinogradBackend else 2  # there it would only take seconds
            pixels = probe(clips, max(lengths), *encoder.probe_hw).to(self._device, self._dtype)
            self._probe = pixels, Reference(self._vae, self._device, pixels, lengths)
        pixels, reference = self._probe
        with kernel_flags(self._device, tf32=False, autotune=False):
            reference.require(encoder.encode_lengths(pixels, lengths))
            if self._dtype != torch.float32 and not warm_up:  # compiling twice would not repay
                # A small fault can hide in the rounding of 16 bits, but not in that of 32.
                twin = self._build(in_float32(self._vae), type(backend)())
                reference.require(twin.encode_lengths(pixels.float(), lengths))
        backend.release()  # the job's shapes may want other tiles
        self._proven[backend.name] = encoder

    def _compile(self, pixels: Tensor, lengths: tuple[int, ...]) -> None:
        """torch.compile tunes for the first sizes that it sees, so the probe's come second."""
        with self._dropping("compiled torch"):
            warm_up = partial(self._run, pixels=pixels, lengths=lengths)
            self._admit(self._torch(compiled=True), warm_up)
            del self._proven["torch"]
        self._will_compile = False

    def _hold_trial(self, pixels: Tensor, lengths: tuple[int, ...]) -> list[Tensor] | None:
        """Return the results of the fastest back end that is right on this batch, if any is."""
        shape = "x".join(map(str, (len(pixels), *pixels.shape[2:])))
        reference = self._reference_for(pixels, lengths, shape)
        passed: dict[str, list[Tensor]] = {}
        for name, encoder in list(self._proven.items()):
            if passed and self._kernels != "auto":
                break
            with self._dropping(name, f" on a batch of {shape}"):
                results = self._run(encoder, pixels, lengths)
                if reference:
                    reference.require([moments[-1:] for moments in results], tf32=self._tf32)
                passed[name] = results
        if not passed:
            return None
        winner = next(iter(passed))
        if len(passed) > 1:
            seconds = {name: self._time(self._proven[name], pixels, lengths) for name in passed}
            winner = min(seconds, key=seconds.__getitem__)
            times = " and ".join(f"{1000 * s:.1f} ms with {name}" for name, s in seconds.items())
            logger.info("A batch of %s takes the VAE %s.", shape, times)
        self._winners[_size_class(pixels)] = winner
        self._announce(self._proven[winner])
        return passed[winner]

    def _reference_for(
        self, pixels: Tensor, lengths: tuple[int, ...], shape: str
    ) -> Reference | None:
        """Take the last clip alone. It needs least memory, and lies at the highest addresses."""
        try:
            reference = Reference(self._vae, self._device, pixels[-1:].contiguous(), lengths)
        except NoReference:
            why = "is not finite"
        except (RuntimeError, MemoryError) as error:
            # diffusers can also pass sizes that a kernel cannot index, where ours cuts them.
            why = "does not fit in memory" if _is_shortage(error) else f"failed ({_cause(error)})"
        else:
            if reference.stock_error > TOLERANCES[self._dtype]:
                logger.warning(
                    "On a clip of the batch of %s, diffusers' own latents in %s are %.0f%% from "
                    "those in float32. Use --dtype fp32, or other versions of torch and cuDNN.",
                    *(shape, self._dtype, 100 * reference.stock_error),
                )
            return reference
        logger.info("The batch of %s goes unchecked, as diffusers' result %s.", shape, why)
        return None

    def _time(self, encoder: VaeEncoder, pixels: Tensor, lengths: tuple[int, ...]) -> float:
        work = partial(self._run, encoder, pixels, lengths)
        return min(seconds_of(work, self._device) for _ in range(_TIMED_RUNS))

    def _run(self, encoder: VaeEncoder, pixels: Tensor, lengths: tuple[int, ...]) -> list[Tensor]:
        is_fast = encoder is not self._stock
        with kernel_flags(self._device, tf32=self._tf32, autotune=is_fast):
            return encoder.encode_lengths(pixels if is_fast else pixels.contiguous(), lengths)

    def _announce(self, encoder: VaeEncoder) -> None:
        if self._build and encoder is not self._announced:
            self._announced = encoder
            if isinstance(encoder, FastEncoder):
                logger.info("The VAE runs on %s kernels.", encoder.backend.name)
            else:
                logger.info("The VAE runs on diffusers' encoder.")

    @contextmanager
    def _dropping(self, name: str, where: str = "") -> Iterator[None]:
        """Warn of a back end that fails in this block, and never use it again."""
        try:
            yield
        except Exception as error:  # a new diffusers, torch or Triton can break it in any way
            if isinstance(error, NoReference) or _is_shortage(error):
                raise
            self._proven.pop(name, None)
            cause = _cause(error)
            message = f"The fast encoder failed its self-check{where} ({cause}). {_WAYS_ON[name]}"
            with warnings.catch_warnings(record=True):  # silent, unless a filter makes it an error
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            logger.warning("%s", message)


def _size_class(pixels_BCTHW: Tensor) -> tuple[bool, int]:
    """Stills and clips take different kernels, as do batches that differ fourfold in size."""
    return pixels_BCTHW.shape[2] == 1, pixels_BCTHW.numel().bit_length() // 2


def _is_shortage(error: Exception) -> bool:
    return is_out_of_memory(error) or found_no_kernel(error)


def _cause(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, Disagreement) else f"{type(error).__name__}: {line}"
