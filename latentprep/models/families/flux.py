"""Flux.1 dev and schnell."""

from latentprep.models.family import Configs, Family, TextRecipe, still_family

PIPELINES = ("FluxPipeline", "FluxImg2ImgPipeline")


def describe(configs: Configs) -> Family:
    is_schnell = configs.read("transformer/config.json").get("guidance_embeds") is False
    clip = TextRecipe(
        network="CLIPTextModel", padding="skipped", layer=None, pooled="pooler_output"
    )
    t5 = TextRecipe(
        network="T5EncoderModel", number=2, max_tokens=256 if is_schnell else 512, padding="stored"
    )
    return still_family("flux", configs, patch=2, text=(clip, t5))
