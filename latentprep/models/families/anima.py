"""Anima."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from latentprep.models.families import qwen_image
from latentprep.models.family import Configs, Family, TextRecipe

if TYPE_CHECKING:
    from latentprep.models.encoder import Tensors

PIPELINES = ("AnimaModularPipeline",)


def describe(configs: Configs) -> Family:
    # Its text conditioner is trained with the denoiser, so we store that one's inputs.
    qwen = TextRecipe(
        network="Qwen3Model",
        max_tokens=512,
        masked=True,
        padding="skipped",
        t5_tokenizer="t5_tokenizer",
    )
    return replace(
        qwen_image.describe(configs),
        cautions={},
        name="anima",
        text=(qwen,),
        join_text=_join,
        text_notes={"has_t5_ids": True},
        is_told_by_vae=False,
    )


def _join(parts: Sequence["Tensors"]) -> "Tensors":
    (qwen,) = parts
    sequence_SD, ids_T = qwen["sequence"], qwen["t5_input_ids"]
    # An empty caption has no token, and is one masked row of zeros.
    mask_S = (qwen["num_tokens"] > 0).repeat(len(sequence_SD))
    return {
        "sequence": sequence_SD * mask_S[:, None],
        "attention_mask": mask_S,
        "t5_input_ids": ids_T,
        "t5_attention_mask": mask_S.new_ones(len(ids_T)),
        "num_tokens": qwen["num_tokens"].maximum(qwen["num_t5_tokens"]),  # either may be cut
    }
