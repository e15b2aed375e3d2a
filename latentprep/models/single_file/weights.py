"""One file under the config of the part that it replaces, and shards that are read as one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from latentprep.core.hashing import digest
from latentprep.models.checkpoint import Part
from latentprep.models.devices import CPU
from latentprep.models.single_file.formats import open_file
from latentprep.models.single_file.tensors import TensorFile
from latentprep.models.single_file.text_encoders import Trim, load_text_encoder
from latentprep.models.single_file.vaes import load_vae
from latentprep.models.weights import StoredWeights, Weights, is_from_diffusers, loading

# The classes whose saved weights transformers only renames, so that we can read them ourselves.
_PLAIN_LANGUAGE_MODELS = ("Llama", "Mistral3", "Qwen2_5_VL", "Qwen3")


@dataclass(frozen=True)
class SingleFileWeights:
    file: Part
    config: Part

    @property
    def identity(self) -> str:
        return digest(*self.file.hashes.values(), self.config.identity)

    def load(
        self,
        network_class: Any,
        dtype: torch.dtype,
        device: torch.device = CPU,
        trim: Trim = lambda whole: whole,
    ) -> Any:
        path, config = self.file.fetch() / next(iter(self.file.hashes)), self.config.fetch()
        file = open_file(path)
        with loading(path):
            if is_from_diffusers(network_class):
                return load_vae(network_class, file, config, dtype)
            return load_text_encoder(network_class, file, config, dtype, device, trim)


def load_trimmed(
    weights: Weights, network_class: Any, dtype: torch.dtype, device: torch.device, trim: Trim
) -> Any:
    """Return the part of a text encoder that `trim` keeps.

    transformers would read a language model's every layer, head and vision tower, and cannot apply
    the scales of Ideogram 4's.
    """
    if isinstance(weights, SingleFileWeights):
        return weights.load(network_class, dtype, device, trim)
    is_plain = network_class.__name__.startswith(_PLAIN_LANGUAGE_MODELS)
    if is_plain and isinstance(weights, StoredWeights) and (names := _shards(weights.part)):
        folder = weights.part.fetch()
        file = TensorFile.joined(folder, [open_file(folder / name) for name in names])
        with loading(folder):
            return load_text_encoder(network_class, file, folder, dtype, device, trim)
    return trim(weights.load(network_class, dtype, device))


def _shards(part: Part) -> list[str]:
    """Name a folder's safetensors files, or none if it is for transformers to load."""

    def read_json(name: str) -> dict[str, Any]:
        return part.checkpoint.read_json(Path(part.subfolder, name).as_posix())

    if read_json("config.json").get("quantization_config"):
        return []
    if "model.safetensors" in part.hashes:
        return ["model.safetensors"]
    if (index := "model.safetensors.index.json") in part.hashes:
        return sorted(set(read_json(index).get("weight_map", {}).values()))
    return []
