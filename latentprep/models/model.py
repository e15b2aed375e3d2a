"""A checkpoint that is identified but not loaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from safetensors import safe_open

from latentprep.core.hashing import digest
from latentprep.models.checkpoint import Memo
from latentprep.models.encoder import Encoder
from latentprep.models.family import Family, Scaling
from latentprep.models.joined_text import JoinedText
from latentprep.models.pixels import Vae
from latentprep.models.weights import StoredWeights, without_decoder
from latentprep.plan.kinds import TEXT, VAE, Description

_STATISTICS = ("latents_mean", "latents_std")
_FOLDED_STATISTICS = ("bn.running_mean", "bn.running_var")


@dataclass(frozen=True, kw_only=True)
class Model:
    model_id: str
    revision: str | None
    family: Family
    text: JoinedText
    vae: Vae | None  # None in a run of text alone
    vae_scaling_factor: float = 1.0
    optional_encoders: Mapping[str, Encoder] = field(default_factory=dict)
    caveat: str | None = None  # what the user must know about these tensors

    @property
    def encoders(self) -> dict[str, Encoder]:
        """By the names that the table of kinds uses, in the order in which they run."""
        return {TEXT: self.text, **self.optional_encoders, **({VAE: self.vae} if self.vae else {})}

    def describe(self) -> dict[str, Description]:
        return {
            name: {"identity": encoder.identity, "dtype": encoder.dtype, **encoder.describe()}
            for name, encoder in self.encoders.items()
        }

    def scaling(self, memo: Memo) -> Scaling:
        """This is no part of `describe`, since it may have to download the VAE."""
        if self.family.scaling:
            return self.family.scaling
        assert self.vae
        key, fold = digest("latent statistics", self.vae.weights.identity), self.family.fold
        if key not in memo:  # remembered, so that a finished folder needs no download
            memo[key] = _read_statistics(self.vae, _FOLDED_STATISTICS if fold else _STATISTICS)
        if fold:
            mean, variance = memo[key]
            return Scaling.per_channel(mean, [math.sqrt(one + fold.epsilon) for one in variance])
        mean, std = memo[key]
        return Scaling.per_channel(mean, std, self.vae_scaling_factor)


def _read_statistics(vae: Vae, statistics: tuple[str, ...]) -> list[list[float]]:
    """Read them at full precision, which a VAE loaded in half precision has lost."""
    name = "diffusion_pytorch_model.safetensors"
    if isinstance(vae.weights, StoredWeights) and name in vae.weights.part.hashes:
        with safe_open(vae.weights.part.fetch() / name, "pt") as file:
            stored = file.keys()
            if all(statistic in stored for statistic in statistics):
                return [file.get_tensor(statistic).tolist() for statistic in statistics]
    network = vae.weights.load(without_decoder(vae.class_name), torch.float32)
    return [attrgetter(statistic)(network).tolist() for statistic in statistics]
