"""Read the file that lists a pipeline's parts, in either of diffusers' two forms."""

from latentprep.models.checkpoint import Checkpoint
from latentprep.models.family import Config
from latentprep.models.registry import FAMILIES

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"


def read_index(checkpoint: Checkpoint) -> Config:
    """Return it as model_index.json has it, with [library, class] for each part."""
    if index := checkpoint.read_json_if_present(INDEX):
        return index
    index = checkpoint.read_json_if_present(MODULAR_INDEX)
    for name, entry in index.items():
        match entry:
            # The first two are null for a part that was not loaded when the index was saved.
            case [library, class_name, dict(source)]:
                is_hinted = not class_name and source.get("pretrained_model_name_or_path")
                index[name] = source.get("type_hint") if is_hinted else [library, class_name]
    modular = index.pop("_class_name", "")
    known = {pipeline for module in FAMILIES.values() for pipeline in module.PIPELINES}
    for name in (modular, modular.replace("Modular", "")):
        if name in known:
            return index | {"_class_name": name}
    return index  # its VAE's class may still tell the family
