"""Z-Image and Z-Image-Turbo."""

from latentprep.models.family import Chat, Configs, Family, TextRecipe, still_family

PIPELINES = ("ZImagePipeline", "ZImageImg2ImgPipeline")


def describe(configs: Configs) -> Family:
    qwen = TextRecipe(
        network="Qwen3Model",
        max_tokens=512,
        masked=True,
        padding="skipped",
        layer=-2,
        chat=Chat(thinking=True),
    )
    return still_family("z-image", configs, patch=2, text=(qwen,), denoiser_takes_mask=True)
