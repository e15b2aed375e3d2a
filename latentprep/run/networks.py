"""A network on a rank's device: loaded on first use, in fp32 if need be, and freed afterwards."""

import gc
import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch

from latentprep.errors import Reason, Rejected, RunError
from latentprep.models.request import DtypeName
from latentprep.run.progress import Stopwatch

logger = logging.getLogger(__name__)

Result = dict[str, torch.Tensor]


class Loadable(Protocol):
    @property
    def dtype(self) -> DtypeName: ...

    def load(self, device: torch.device, dtype: torch.dtype) -> Callable[..., list[Result]]: ...


class Network:
    def __init__(
        self, name: str, part: Loadable, device: torch.device, stopwatch: Stopwatch
    ) -> None:
        self._name, self._part, self._device, self._stopwatch = name, part, device, stopwatch
        self._stored_dtype = self._dtype = getattr(torch, part.dtype)
        self._encode: Callable[..., list[Result]] | None = None

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        self._free()

    def __call__(self, *inputs: Any) -> list[Result | Rejected]:
        """Encode a batch. A member whose result is not finite gets a `Rejected` in its place."""
        results = self._run(inputs)
        if self._dtype != torch.float32 and not all(map(_is_finite, results)):
            logger.warning(
                "The %s gave a NaN or an infinity in %s. That batch is redone in float32, which "
                "this rank then keeps using.",
                *(self._name, self._part.dtype),
            )
            self._free()  # both would not fit
            self._dtype = torch.float32
            results = self._run(inputs)
        fix = "Use bf16." if self._part.dtype == "float16" else "Check the model's weights."
        problem = f"the {self._name} gives it a NaN or an infinity in {self._part.dtype}. {fix}"
        return [r if _is_finite(r) else Rejected(problem, Reason.NON_FINITE) for r in results]

    def _run(self, inputs: tuple[Any, ...]) -> list[Result]:
        try:
            if self._encode is None:
                with self._stopwatch.time("loading models"):
                    self._encode = self._part.load(self._device, self._dtype)
            with self._stopwatch.time(self._name):
                results = self._encode(*inputs)
        except torch.cuda.OutOfMemoryError as error:
            fix = (
                "Lower --batch_size, or add --use_tiling"
                if self._name == "VAE"
                else "Add --fp8_llm"
            )
            raise RunError(
                f"{self._device} has too little memory for the {self._name} in {self._dtype}, on a "
                f"batch of {len(inputs[0])}. {fix}, or use --dtype bf16."
            ) from error
        return [
            {
                name: t.to(self._stored_dtype) if t.is_floating_point() else t
                for name, t in r.items()
            }
            for r in results
        ]

    def _free(self) -> None:
        if self._encode:
            self._encode = None
            gc.collect()
            torch.cuda.empty_cache()


def _is_finite(result: Result) -> bool:
    return all(tensor.isfinite().all() for tensor in result.values())
