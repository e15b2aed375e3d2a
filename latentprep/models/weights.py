"""Load a network through diffusers or transformers, and insist on all its weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

import torch

from latentprep.errors import RunError
from latentprep.models.checkpoint import Part


class Weights(Protocol):
    @property
    def identity(self) -> str:
        """Covers the weights and the config."""

    def load(self, network_class: Any, dtype: torch.dtype) -> Any:
        """Return the network on the CPU, in evaluation mode."""


@dataclass(frozen=True)
class StoredWeights:
    part: Part

    @property
    def identity(self) -> str:
        return self.part.identity

    def load(self, network_class: Any, dtype: torch.dtype) -> Any:
        folder = self.part.fetch()
        options: dict[str, Any] = {"dtype": dtype}
        if network_class.__module__.startswith("diffusers"):
            options = {"torch_dtype": dtype, "low_cpu_mem_usage": bool(find_spec("accelerate"))}
        try:
            with _quiet():
                network, report = network_class.from_pretrained(
                    folder, output_loading_info=True, **options
                )
        except MemoryError:
            raise
        except Exception as error:  # each file format has its own
            raise RunError(f"{folder}: cannot be loaded ({error}). Download it again.") from error
        # The libraries would fill these with random numbers.
        if missing := sorted(report["missing_keys"]):
            raise RunError(
                f"{folder}: lacks {len(missing)} weights of {network_class.__name__}, such as "
                f"{missing[0]}. Download it again."
            )
        return network


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep each rank's loading bar and list of unused weights off the one progress bar."""
    from transformers.utils import logging as transformers_logging

    library = logging.getLogger("transformers")
    level, had_bars = library.level, transformers_logging.is_progress_bar_enabled()
    library.setLevel(logging.ERROR)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        library.setLevel(level)
        if had_bars:
            transformers_logging.enable_progress_bar()
