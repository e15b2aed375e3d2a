"""ERNIE-Image."""

from latentprep.models.family import Configs, Family, TextRecipe, folded_family

PIPELINES = ("ErnieImagePipeline",)

_EPSILON = 1e-5  # what it was trained with; its VAE's config has another
_MAX_TOKENS = 2048  # the pipeline's only limit is its tokenizer's, which may be endless


def describe(configs: Configs) -> Family:
    limit = configs.read("tokenizer/tokenizer_config.json").get("model_max_length") or _MAX_TOKENS
    mistral = TextRecipe(
        network="Mistral3Model",
        model_types=("ministral3", "mistral"),
        max_tokens=int(min(limit, _MAX_TOKENS)),
        masked=True,
        padding="skipped",
        layer=-2,
    )
    return folded_family(
        "ernie-image",
        configs,
        epsilon=_EPSILON,
        text=(mistral,),
        denoiser_takes_mask=True,
        needs={"transformers": "5.0"},
    )
