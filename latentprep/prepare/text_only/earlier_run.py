"""New text for a folder that a full run has written."""

import logging
from dataclasses import replace

from latentprep.core.errors import UsageError
from latentprep.models.model import Model
from latentprep.prepare.options import Options
from latentprep.store.rows import Row

logger = logging.getLogger(__name__)

_TEXT_FLAGS = (
    "model_id",
    "text_encoder1",
    "text_encoder2",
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


def keeping_layout(options: Options, info: Row) -> Options:
    """Leave the folder's subfolders, and its share of the inputs, as they are."""
    shard = info.get("shard") and (info["shard"]["index"], info["shard"]["count"])
    fan_out = options.fan_out or info.get("fan_out", False)
    return replace(options, shard=options.shard or shard, fan_out=fan_out)


def check_refresh(options: Options, model: Model, info: Row) -> None:
    if (family := info["model"]["family"]) != model.family.name:
        raise UsageError(
            f"{options.output_dir}: holds latents of {family}, and {model.model_id} is "
            f"{model.family.name}. Give the --model_id that they were made with."
        )
    old, new = info.get("text_options") or info["options"], options.recorded()
    for name in _TEXT_FLAGS:  # after a caption edit, it is easy to leave one out
        if old.get(name) != new.get(name):
            values = (repr(flags[name]) if flags.get(name) else "unset" for flags in (old, new))
            logger.warning("--%s was %s for this folder's text, and is now %s.", name, *values)
