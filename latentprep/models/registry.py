"""The families, and how a checkpoint's is recognised."""

from latentprep.core.errors import UsageError
from latentprep.models.families import (
    cogvideox,
    flux,
    hunyuan_video,
    ltx_video,
    pixart,
    qwen_image,
    sd15,
    sdxl,
    wan,
)
from latentprep.models.family import Configs, Family

FAMILIES = {
    module.describe(Configs()).name: module
    for module in (cogvideox, wan, hunyuan_video, ltx_video, flux, qwen_image, sd15, sdxl, pixart)
}


def recognise(model_id: str, configs: Configs, name: str | None) -> Family:
    """Describe a checkpoint as the family `name`, or else as the one that its configs show."""
    pipeline, vae_class = configs.pipeline.get("_class_name"), configs.vae.get("_class_name")
    fitting = [
        module
        for known, module in FAMILIES.items()
        if (known == name if name else pipeline in module.PIPELINES)
        or (not name and not pipeline and module.describe(Configs()).vae_class == vae_class)
    ]
    if len(fitting) != 1:
        found = pipeline or f"an {vae_class} with no model_index.json"
        raise UsageError(
            f"{model_id}: is {found}, which is not a known family. The families are "
            f"{', '.join(FAMILIES)}. If it has the parts of one of them, name that with --family."
        )
    family: Family = fitting[0].describe(configs)
    if vae_class not in (None, family.vae_class):
        raise UsageError(
            f"{model_id}: its VAE is an {vae_class}, but {family.name} needs an "
            f"{family.vae_class}. Check --model_id, --family and --vae."
        )
    return family
