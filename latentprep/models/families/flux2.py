"""FLUX.2 dev and klein."""

from latentprep.models.family import Chat, Configs, Family, TextRecipe, folded_family
from latentprep.plan.references import ReferenceRule

PIPELINES = (
    "Flux2Pipeline",
    "Flux2KleinPipeline",
    "Flux2KleinKVPipeline",
    "Flux2KleinBaseModularPipeline",
)

# The model was trained behind this exact prompt, line break included.
_SYSTEM = (
    "You are an AI that reasons about image descriptions. You give structured responses focusing "
    "on object relationships, object\nattribution and actions without speculation."
)
# The encoders are told where the padding is. The denoiser is not, so it sees those rows.
_DEV = TextRecipe(
    network="Mistral3ForConditionalGeneration",
    model_types=("mistral",),
    max_tokens=512,
    masked=True,
    padding="stored",
    layers=(9, 19, 29),
    cleaning="flux2",
    chat=Chat(system=_SYSTEM, in_parts=True, opens_reply=False),
    # In transformers 5, Llama's tokenizer class drops every space of a byte-level vocabulary.
    tokenizer="PreTrainedTokenizerFast",
)
_KLEIN = TextRecipe(
    network="Qwen3Model",
    max_tokens=512,
    masked=True,
    padding="stored",
    layers=(8, 17, 26),
    chat=Chat(thinking=False),
)


def describe(configs: Configs) -> Family:
    is_klein = "Klein" in configs.pipeline.get("_class_name", "") or (
        configs.read("text_encoder/config.json").get("model_type") == "qwen3"
    )
    text = (_KLEIN if is_klein else _DEV,)
    return folded_family("flux2", configs, text=text, references=ReferenceRule(fit="cap"))
