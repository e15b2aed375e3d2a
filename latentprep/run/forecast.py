"""What --dry_run prints."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from random import Random
from statistics import mean

from tqdm import tqdm

from latentprep.models.model import Model
from latentprep.plan.sample import File, Sample
from latentprep.run.plan import Plan
from latentprep.run.summary import describe_rejections

_TENSOR_FILE_OVERHEAD = 1500  # bytes of torch.save's container
_MEDIA_BYTES_PER_PIXEL = {"video": 0.05, "image": 1.5}  # typical; it depends on the content
_MAX_TOKENIZED = 2000  # captions; their lengths stand for all
_REJECTIONS_PER_REASON = 20


def forecast(plan: Plan, missing: Collection[str], model: Model | None) -> Iterator[str]:
    samples, drafts = plan.all_samples(), list(plan.drafts())
    num_cached = sum(all(file.key not in missing for file in draft.files) for draft in drafts)
    yield (
        f"Dry run: {len(drafts)} samples from {len(plan.accepted)} inputs. "
        f"{num_cached} cached, {len(drafts) - num_cached} to encode, "
        f"{len(plan.rejected)} inputs to reject."
    )
    if samples:
        yield from _bucket_table(samples)
        yield _describe_fit(samples)
    yield _describe_disk([f for key, f in plan.files_by_key().items() if key in missing], model)
    if plan.rejected:
        yield "Would be rejected:"
        yield describe_rejections(plan.rejected_rows(), _REJECTIONS_PER_REASON)


def _bucket_table(samples: Sequence[Sample]) -> Iterator[str]:
    yield "frames  height   width  samples"
    for (frames, height, width), count in sorted(Counter(s.clip.shape for s in samples).items()):
        yield f"{frames:6}  {height:6}  {width:6}  {count:7}"


def _describe_fit(samples: Sequence[Sample]) -> str:
    cropped, enlarged, stretched = [], [], []
    for sample in samples:
        clip = sample.clip
        scales = [
            new / old for new, old in zip(clip.resized_hw, sample.source.info.size_hw, strict=True)
        ]
        cropped.append(1 - math.prod(clip.size_hw) / math.prod(clip.resized_hw))
        if max(scales) > 1:
            enlarged.append(max(scales))
        if sample.settings.fit == "stretch" and max(scales) > 1.01 * min(scales):
            stretched.append(max(scales) / min(scales))
    parts = [f"Cropped away: {mean(cropped):.0%} on average, {max(cropped):.0%} at most."]
    for label, factors in (("Enlarged", enlarged), ("Stretched", stretched)):
        most = f", by up to {max(factors):.2f}x" if factors else ""
        parts.append(f"{label}: {len(factors)} samples{most}.")
    return " ".join(parts)


def _describe_disk(files: Sequence[File], model: Model | None) -> str:
    tensors = media = 0.0
    for file in files:
        if file.clip and file.kind in _MEDIA_BYTES_PER_PIXEL:
            media += math.prod(file.clip.shape) * _MEDIA_BYTES_PER_PIXEL[file.kind]
            continue
        assert model
        tensors += _TENSOR_FILE_OVERHEAD
        if file.kind == "prompt_extras":
            tensors += model.extras_bytes()
        elif file.kind == "image_embed":
            tensors += model.image_embed_bytes()
        elif file.clip:
            tensors += model.latent_bytes(file.num_frames, *file.clip.size_hw)
    prompts = [file.prompt for file in files if file.prompt and file.kind == "prompt_embed"]
    if model and prompts:
        some = Random(0).sample(prompts, min(len(prompts), _MAX_TOKENIZED))
        tensors += model.embedding_bytes(some) * len(prompts) / len(some)
    for_tensors, for_media = (
        tqdm.format_sizeof(size, "B") if size else "0B" for size in (tensors, media)
    )
    return f"Disk needed: {for_tensors} for tensors, and roughly {for_media} for MP4s and PNGs."
