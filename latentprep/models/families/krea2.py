"""Krea 2, Raw and Turbo."""

from dataclasses import replace

from latentprep.core.errors import UsageError
from latentprep.models.families import qwen_image
from latentprep.models.family import Configs, Family, Template, TextRecipe

PIPELINES = ("Krea2Pipeline", "Krea2TurboModularPipeline")


def describe(configs: Configs) -> Family:
    states = configs.pipeline.get("text_encoder_select_layers") or range(2, 36, 3)
    encoder = configs.read("text_encoder/config.json").get("text_config", {})
    depth = encoder.get("num_hidden_layers", 36)
    if not all(0 < state < depth for state in states):  # the two ends are no layer's output
        raise UsageError(
            f"Krea 2's text_encoder_select_layers is {list(states)}, and only 1 to {depth - 1} can "
            "be taken from its text encoder. Check --model_id."
        )
    opening, closing = qwen_image.TURNS.split("{}")
    # The pipeline pads before the closing tokens, but its positions skip the padding. So a pass
    # without padding gives the same rows.
    qwen = TextRecipe(
        network="Qwen3VLModel",
        model_types=("qwen3_vl_text",),
        max_tokens=512,
        masked=True,
        padding="skipped",
        layers=tuple(state - 1 for state in states),
        template=Template(text=opening + "{}", dropped_tokens=34, closing=closing),
    )
    return replace(
        qwen_image.describe(configs),
        cautions={},
        name="krea2",
        text=(qwen,),
        text_notes={"layers": len(states)},
        is_told_by_vae=False,
        needs={"transformers": "4.57"},
    )
