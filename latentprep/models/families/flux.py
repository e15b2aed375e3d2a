"""Flux.1 dev and schnell."""

from latentprep.models.family import Configs, Family, TextRecipe, still_family

PIPELINES = ("FluxPipeline", "FluxImg2ImgPipeline")

_DOUBT = (
    "has no transformer/config.json, so it is taken for Flux.1 dev. For schnell, add "
    "--max_sequence_length 256."
)


def describe(configs: Configs) -> Family:
    denoiser = configs.read("transformer/config.json")
    is_schnell = denoiser.get("guidance_embeds") is False
    clip = TextRecipe(
        network="CLIPTextModel", padding="skipped", layer=None, pooled="pooler_output"
    )
    t5 = TextRecipe(
        network="T5EncoderModel", number=2, max_tokens=256 if is_schnell else 512, padding="stored"
    )
    return still_family(
        "flux", configs, patch=2, text=(clip, t5), token_doubt=None if denoiser else _DOUBT
    )
