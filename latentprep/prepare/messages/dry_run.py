"""What --dry_run prints."""

import math
from collections import Counter
from collections.abc import Iterator

from latentprep.media.clips import Shape
from latentprep.prepare.messages.plan_warnings import Spread, stretch_of
from latentprep.prepare.messages.summary import describe_rejections
from latentprep.prepare.plan import Plan

_REJECTIONS_PER_REASON = 20


def forecast(plan: Plan, has_pixels: bool) -> Iterator[str]:
    yield (
        f"Dry run: {plan.num_rows} samples from {len(plan.accepted)} inputs. "
        f"{plan.num_rows - plan.num_new_rows} cached, {plan.num_new_rows} to encode, "
        f"{len(plan.rejected)} inputs to reject."
    )
    if has_pixels and plan.num_rows:
        yield from _describe_buckets(plan)
    yield plan.work.disk.describe()
    if plan.rejected:
        yield "Would be rejected:"
        yield describe_rejections(plan.rejected_rows(), _REJECTIONS_PER_REASON)


def _describe_buckets(plan: Plan) -> Iterator[str]:
    counts: Counter[Shape] = Counter()
    cropped, enlarged, stretched = Spread(), Spread(), Spread()
    for sample in (s for position in plan.accepted for s in plan.dataset._planner.plan(position)):
        clip = sample.clip
        counts[clip.shape] += 1
        scales = [
            new / old for new, old in zip(clip.resized_hw, sample.source.info.size_hw, strict=True)
        ]
        cropped.add(1 - math.prod(clip.size_hw) / math.prod(clip.resized_hw))
        if max(scales) > 1:
            enlarged.add(max(scales))
        if sample.settings.fit == "stretch" and (stretch := stretch_of(sample)) > 1.01:
            stretched.add(stretch)

    yield "frames  height   width  samples"
    for (frames, height, width), count in sorted(counts.items()):
        yield f"{frames:6}  {height:6}  {width:6}  {count:7}"
    mean = cropped.total / cropped.count
    parts = [f"Cropped away: {mean:.0%} on average, {cropped.most:.0%} at most."]
    for label, factors in (("Enlarged", enlarged), ("Stretched", stretched)):
        most = f", by up to {factors.most:.2f}x" if factors.count else ""
        parts.append(f"{label}: {factors.count} samples{most}.")
    yield " ".join(parts)
