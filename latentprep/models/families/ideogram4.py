"""Ideogram 4."""

from latentprep.models.family import Chat, Configs, Family, TextRecipe, folded_family

PIPELINES = ("Ideogram4Pipeline",)


def describe(configs: Configs) -> Family:
    qwen = TextRecipe(
        network="Qwen3VLModel",
        model_types=("qwen3_vl_text",),
        max_tokens=2048,
        masked=True,
        padding="skipped",
        layers=(*range(0, 36, 3), 35),
        interleaved=True,
        chat=Chat(in_parts=True),
    )
    return folded_family(
        "ideogram4",
        configs,
        order=("row", "column", "channel"),
        text=(qwen,),
        denoiser_takes_mask=True,
        needs={"transformers": "4.57"},
    )
