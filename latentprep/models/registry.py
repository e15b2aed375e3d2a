"""Recognise a checkpoint's family."""

from collections.abc import Callable

from latentprep.errors import UsageError
from latentprep.models.checkpoint import Checkpoint, Memo
from latentprep.models.cogvideox import CogVideoX
from latentprep.models.demo import open_demo
from latentprep.models.family import EncodeSettings, Model

_FAMILIES_BY_VAE: dict[str, Callable[[Checkpoint, EncodeSettings, Memo], Model]] = {
    "AutoencoderKLCogVideoX": CogVideoX.open,
}


def open_model(model_id: str, settings: EncodeSettings, memo: Memo) -> Model:
    """Identify a model without loading or downloading its weights."""
    if model_id == "demo":
        return open_demo(settings, memo)
    checkpoint = Checkpoint.open(model_id, landmark="vae/config.json")
    vae_class = checkpoint.read_json("vae/config.json").get("_class_name")
    if vae_class not in _FAMILIES_BY_VAE:
        raise UsageError(
            f"{model_id}: its VAE is {vae_class}, which is not supported. "
            f"Give --model_id a model with one of these: {', '.join(_FAMILIES_BY_VAE)}."
        )
    return _FAMILIES_BY_VAE[vae_class](checkpoint, settings, memo)
