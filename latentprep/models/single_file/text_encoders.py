"""The layouts in which text encoders are published, and how each becomes transformers'."""

import logging
import re
from pathlib import Path
from typing import Any

import torch

from latentprep.core.errors import RunError
from latentprep.models.single_file.assembly import Absent, assemble
from latentprep.models.single_file.gguf_format import ARCHITECTURE, from_gguf
from latentprep.models.single_file.quantised import widened
from latentprep.models.single_file.tensors import Renames, TensorFile

logger = logging.getLogger(__name__)

# Where a checkpoint of the whole pipeline keeps each CLIP.
SD_CLIP = "cond_stage_model.transformer."
SDXL_CLIP = "conditioner.embedders.0.transformer."
SDXL_OPEN_CLIP = "conditioner.embedders.1.model."

_CLIP_L_WIDTH = 768
_T5_TABLE = "encoder.embed_tokens.weight"
# Files, classes and versions of transformers wrap one network in any of these.
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)+")
_WAN_T5: Renames = (
    (r"^token_embedding\.", "shared."),
    (r"^norm\.", "encoder.final_layer_norm."),
    (r"^blocks\.", "encoder.block."),
    (r"\.norm1\.", ".layer.0.layer_norm."),
    (r"\.attn\.", ".layer.0.SelfAttention."),
    (r"\.pos_embedding\.embedding\.", ".layer.0.SelfAttention.relative_attention_bias."),
    (r"\.norm2\.", ".layer.1.layer_norm."),
    (r"\.ffn\.gate\.0\.", ".layer.1.DenseReluDense.wi_0."),
    (r"\.ffn\.fc1\.", ".layer.1.DenseReluDense.wi_1."),
    (r"\.ffn\.fc2\.", ".layer.1.DenseReluDense.wo."),
)


def load_text_encoder(
    network_class: Any, file: TensorFile, config: Path, dtype: torch.dtype, device: torch.device
) -> Any:
    """Of a language model, return the body alone. Files often lack its head and vision tower."""
    name = network_class.__name__
    settings = network_class.config_class.from_pretrained(config)
    if name.startswith("CLIP"):
        network = _without_weights(network_class, settings)
        return assemble(network, _as_clip(file, network), dtype, device, _bare)
    if name.endswith("T5EncoderModel"):
        network = _without_weights(network_class, settings)
        return assemble(network, _as_t5(file, network), dtype, device, _table_once)
    import transformers

    settings = settings.get_text_config()
    network = _without_weights(transformers.MODEL_MAPPING[type(settings)], settings)
    file = _as_language_model(file, network)
    _mark_pruned_layers(network, file)
    return assemble(network, file, dtype, device)


def _without_weights(network_class: Any, settings: Any) -> Any:
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        return network_class(settings)


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _table_once(name: str) -> str:
    return _T5_TABLE if name == "shared.weight" else name


def _as_clip(file: TensorFile, network: Any) -> TensorFile:
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    is_projected = hasattr(network, "text_projection")
    prefixes = (SDXL_OPEN_CLIP,) if is_projected else (SD_CLIP, SDXL_CLIP)
    file = widened(file, next(filter(file.has, prefixes), ""))
    if file.has("transformer.resblocks."):
        converted = convert_open_clip_checkpoint(network, file.read_all(), prefix="")
        file = TensorFile.holding(file.path, converted)
    file = file.renamed(_bare)
    if is_projected and network.config.hidden_size == _CLIP_L_WIDTH:
        # SD 3 pools CLIP-L without a projection, for which diffusers has the identity.
        identity = {"text_projection.weight": torch.eye(_CLIP_L_WIDTH)}
        return TensorFile.holding(file.path, identity | file.read_all())
    return file


def _as_t5(file: TensorFile, network: Any) -> TensorFile:
    if ARCHITECTURE in file.metadata:
        file = from_gguf(file, network.state_dict(), network.config)
    file = widened(file)
    if file.has("token_embedding."):
        file = file.substituted(_WAN_T5)
    return file if _T5_TABLE in file.shapes else file.renamed(_table_once)


def _as_language_model(file: TensorFile, network: Any) -> TensorFile:
    if ARCHITECTURE in file.metadata:
        return from_gguf(file, network.state_dict(), network.config)
    file = widened(file).renamed(_bare)
    # Qwen3 and the body of Qwen3-VL have the same names and shapes, and other weights.
    model_type, has_tower = network.config.model_type, file.has("visual.")
    if model_type == "qwen3" and has_tower:
        raise RunError(f"{file.path}: is a Qwen-VL, but this model needs Qwen3. Use that file.")
    if model_type == "qwen3_vl_text" and not has_tower:
        logger.warning("%s: has no vision tower. Check that it is Qwen3-VL, not Qwen3.", file.path)
    return file


def _mark_pruned_layers(network: Any, file: TensorFile) -> None:
    """ComfyUI's files may end after the last layer whose output the model takes."""
    for number in reversed(range(1, len(network.layers))):
        if file.has(f"layers.{number}."):
            break
        network.layers[number] = Absent(file.path, f"layer {number}")
        if not file.has("norm."):
            network.norm = Absent(file.path, "the final norm")
