"""Hold a run of text alone to the run that wrote its folder."""

import logging
from dataclasses import replace

from latentprep.core.errors import UsageError
from latentprep.models.model import Model
from latentprep.prepare.options import Options
from latentprep.store.schema import DatasetInfo

logger = logging.getLogger(__name__)

_TEXT_FLAGS = (
    "model_id",
    "text_encoder1",
    "text_encoder2",
    "text_encoder3",
    "text_encoder_dtype",
    "fp8_llm",
    "max_sequence_length",
    "text_mask",
    "image_template",
    "id_token",
    "caption_prefix",
    "shuffle_tags",
    "keep_tags",
)


def keeping_layout(options: Options, info: DatasetInfo) -> Options:
    """Leave the folder's subfolders, and its share of the inputs, as they are."""
    shard = (info.shard["index"], info.shard["count"]) if info.shard else None
    return replace(options, shard=options.shard or shard, fan_out=options.fan_out or info.fan_out)


def check_text_flags(options: Options, model: Model, info: DatasetInfo) -> None:
    if info.model and (family := info.model["family"]) != model.family.name:
        raise UsageError(
            f"{options.output_dir}: holds latents of {family}, and {model.model_id} is "
            f"{model.family.name}. Give the --model_id that they were made with."
        )
    old, new = info.text_options or info.options, options.recorded()
    for name in _TEXT_FLAGS:  # after a caption edit, it is easy to leave one out
        if old.get(name) != new.get(name):
            values = (repr(flags[name]) if flags.get(name) else "unset" for flags in (old, new))
            logger.warning("--%s was %s for this folder's text, and is now %s.", name, *values)
