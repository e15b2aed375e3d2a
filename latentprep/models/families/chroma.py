"""Chroma."""

from latentprep.models.family import Configs, Family, TextRecipe, still_family

PIPELINES = ("ChromaPipeline", "ChromaImg2ImgPipeline")


def describe(configs: Configs) -> Family:
    t5 = TextRecipe(
        network="T5EncoderModel", max_tokens=512, masked=True, padding="skipped", seen_padding=1
    )
    return still_family("chroma", configs, patch=2, text=(t5,), denoiser_takes_mask=True)
