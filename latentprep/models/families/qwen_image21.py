"""Qwen-Image 2.1, from text."""

from latentprep.models.family import Configs, Family, Scaling, Template, TextRecipe
from latentprep.plan.geometry import Geometry

PIPELINES = ("QwenImage21Pipeline", "QwenImage21TurboModularPipeline")

# The model was trained behind this exact prompt.
_SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_TURNS = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def describe(configs: Configs) -> Family:
    qwen = TextRecipe(
        network="Qwen3VLForConditionalGeneration",
        model_types=("qwen3_vl_text",),
        max_tokens=2048,  # the pipeline has no limit
        masked=True,
        padding="skipped",
        layers=(-1,),
        cleaning="space if empty",
        template=Template(text=_SYSTEM_TURN + _TURNS, dropped_text=_SYSTEM_TURN),
        tokenizer_folder="processor",
    )
    return Family(
        name="qwen-image-2.1",
        geometry=Geometry(size_multiple=32),
        vae_class="AutoencoderKLQwenImage21",
        spatial_stride=16,
        channels=configs.vae.get("z_dim", 64),
        scaling=Scaling.from_config(configs.vae),
        text=(qwen,),
        denoiser_takes_mask=True,
        needs={"diffusers": "0.41", "transformers": "4.57"},
    )
