"""Qwen-Image."""

from latentprep.models.family import Configs, Family, Scaling, Template, TextRecipe
from latentprep.plan.geometry import Geometry

PIPELINES = ("QwenImagePipeline", "QwenImageImg2ImgPipeline")

# The model was trained behind this exact prompt.
TURNS = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
UNSEEN_CONTROL = (
    "its text encoder does not see a control. Give the picture that is edited as --reference_dir "
    "or --reference_column."
)
_UNSEEN_REFERENCES = (
    "as qwen-image, its text encoder does not see the references. To train Qwen-Image-Edit, give "
    "that model as --model_id, or --family qwen-image-edit."
)


def describe(configs: Configs) -> Family:
    qwen = TextRecipe(
        network="Qwen2_5_VLForConditionalGeneration",
        max_tokens=512,
        masked=True,
        padding="skipped",
        template=Template(text=TURNS, dropped_tokens=34),
    )
    return Family(
        name="qwen-image",
        geometry=Geometry(size_multiple=16),
        vae_class="AutoencoderKLQwenImage",
        spatial_stride=8,
        channels=configs.vae.get("z_dim", 16),
        scaling=Scaling.from_config(configs.vae),
        text=(qwen,),
        denoiser_takes_mask=True,
        cautions={"reference": _UNSEEN_REFERENCES},
    )
