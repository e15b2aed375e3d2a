"""One file, under the config of the part that it replaces."""

from dataclasses import dataclass
from typing import Any

import torch

from latentprep.core.hashing import digest
from latentprep.models.checkpoint import Part
from latentprep.models.devices import CPU
from latentprep.models.single_file.formats import open_file
from latentprep.models.single_file.text_encoders import load_text_encoder
from latentprep.models.single_file.vaes import load_vae
from latentprep.models.weights import is_from_diffusers, loading


@dataclass(frozen=True)
class SingleFileWeights:
    file: Part
    config: Part

    @property
    def identity(self) -> str:
        return digest(*self.file.hashes.values(), self.config.identity)

    def load(self, network_class: Any, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        path, config = self.file.fetch() / next(iter(self.file.hashes)), self.config.fetch()
        file = open_file(path)
        with loading(path):
            if is_from_diffusers(network_class):
                return load_vae(network_class, file, config, dtype)
            return load_text_encoder(network_class, file, config, dtype, device)
