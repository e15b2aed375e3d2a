"""Turn each way of naming a model into one: a diffusers checkpoint, and parts in place of its."""

from dataclasses import replace
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.models.checkpoint import check_not_a_missing_path
from latentprep.models.family import Configs
from latentprep.models.pipeline_index import LANDMARKS
from latentprep.models.registry import FAMILIES
from latentprep.models.repositories import repository_of
from latentprep.models.request import DEFAULT_MODEL_ID, ModelRequest
from latentprep.models.single_file.formats import open_file
from latentprep.models.single_file.text_encoders import SD_CLIP, SDXL_OPEN_CLIP

_UNSUPPORTED_CHECKPOINTS = {
    "cond_stage_model.model.": "Stable Diffusion 2",
    "conditioner.embedders.0.model.": "SDXL's refiner",
}
_PLAYGROUND = "playgroundai/playground-v2.5-1024px-aesthetic"  # SDXL, with other latent statistics
_WAN_VAE, _WAN_TEXT, _WAN_CLIP = "Wan2.?_VAE.pth", "models_t5_umt5*.pth", "models_clip_*.pth"
_WAN_WITH_CLIP = "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
_FIRST_RELEASED_FAMILIES = "wan hunyuanvideo ltx-video flux qwen-image sd15 sdxl pixart"


def spelled_out(request: ModelRequest) -> ModelRequest:
    """Return a request whose `model_id` has diffusers' configs. No host is contacted."""
    if not request.model_id:
        return replace(request, model_id=_default_model(request))
    path = Path(request.model_id)
    if request.model_id != "demo" and path.is_file():
        return _from_all_in_one(request, path)
    is_wans = any(path.glob(_WAN_VAE)) or any(path.glob(_WAN_TEXT))
    if is_wans and not any((path / landmark).is_file() for landmark in LANDMARKS):
        return _from_wan_folder(request, path)
    return request


def _default_model(request: ModelRequest) -> str:
    for location in filter(None, (request.vae, *request.text_encoders.values())):
        check_not_a_missing_path(location)
    has_vae_file = _is_file(request.vae)
    if has_vae_file and not request.family:
        raise UsageError(
            f"{request.vae}: several families share each kind of VAE, so name yours with "
            f"--family. The families are {', '.join(FAMILIES)}."
        )
    if not request.family or (request.family == "cogvideox" and not has_vae_file):
        return DEFAULT_MODEL_ID
    if _is_served_by_cogvideox(request, request.family):
        return DEFAULT_MODEL_ID
    return repository_of(request.family, request)


def _is_served_by_cogvideox(request: ModelRequest, family: str) -> bool:
    """Folders of parts, with at most CogVideoX's T5 to add, worked in the first release.

    Another repository would change their keys.
    """
    if family not in _FIRST_RELEASED_FAMILIES.split() or not request.vae or _is_file(request.vae):
        return False
    return all(
        (recipe.number, recipe.network) == (1, "T5EncoderModel")
        or ((location := request.text_encoders[recipe.number]) and not _is_file(location))
        for recipe in FAMILIES[family].describe(Configs()).text
    )


def _from_all_in_one(request: ModelRequest, path: Path) -> ModelRequest:
    file = open_file(path)
    family = "sdxl" if file.has(SDXL_OPEN_CLIP) else "sd15" if file.has(SD_CLIP) else None
    if not family:
        for prefix, model in _UNSUPPORTED_CHECKPOINTS.items():
            if file.has(prefix):
                raise UsageError(f"{path}: is {model}, which is not supported. Use SD 1.5 or SDXL.")
        raise UsageError(
            f"{path}: is no whole checkpoint of SD 1.5 or SDXL. For other single files, give "
            "--family, --vae and --text_encoder1 in place of --model_id. No denoiser is needed."
        )
    _check_family(request, family)
    if not request.vae and not file.has("first_stage_model."):
        raise UsageError(f"{path}: holds no VAE. Give the one that it is used with as --vae.")
    return replace(
        request,
        model_id=_PLAYGROUND if file.has("edm_mean") else repository_of(family, request),
        family=family,
        vae=request.vae or str(path),
        text_encoder1=request.text_encoder1 or str(path),
        text_encoder2=request.text_encoder2 or (str(path) if family == "sdxl" else None),
    )


def _from_wan_folder(request: ModelRequest, folder: Path) -> ModelRequest:
    family = "wan-vace" if request.family == "wan-vace" else "wan"
    _check_family(request, family)
    request = replace(
        request,
        family=family,
        vae=request.vae or _only_file(folder, _WAN_VAE, "--vae"),
        text_encoder1=request.text_encoder1 or _only_file(folder, _WAN_TEXT, "--text_encoder1"),
    )
    if any(folder.glob(_WAN_CLIP)):
        return replace(request, model_id=_WAN_WITH_CLIP)
    return replace(request, model_id=repository_of(family, request))


def _only_file(folder: Path, pattern: str, flag: str) -> str:
    found = list(folder.glob(pattern))
    if len(found) != 1:
        raise UsageError(
            f"{folder}: has {len(found)} files named like {pattern}, where Wan's own folder has "
            f"one. Name the file with {flag}."
        )
    return str(found[0])


def _check_family(request: ModelRequest, family: str) -> None:
    if request.family not in (None, family):
        raise UsageError(
            f"{request.model_id}: is {family}, and not {request.family}. Remove --family."
        )


def _is_file(location: str | None) -> bool:
    return bool(location and Path(location).is_file())
