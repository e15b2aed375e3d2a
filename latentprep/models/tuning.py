"""How the VAE is run. Each field is the flag of the same name. This module imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from latentprep.models.model import Model


@dataclass(frozen=True, kw_only=True, slots=True)
class Tuning:
    batch_size: int = 1

    def apply(self, model: "Model", device_type: str) -> "Model":
        """Return the model as every rank is to run it. Its identities go into the keys."""
        return model
