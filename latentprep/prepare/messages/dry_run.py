"""What --dry_run prints."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from latentprep.media.clips import Shape
from latentprep.plan.sample import Sample
from latentprep.prepare.messages.plan_warnings import Spread, stretch_of
from latentprep.prepare.messages.summary import describe_rejections

if TYPE_CHECKING:
    from latentprep.prepare.plan import Plan

_REJECTIONS_PER_REASON = 20


def describe_plan(plan: "Plan") -> Iterator[str]:
    yield (
        f"Dry run: {plan.num_rows} samples from {len(plan.accepted)} inputs. "
        f"{plan.num_rows - plan.num_new_rows} cached, {plan.num_new_rows} to encode, "
        f"{len(plan.rejected)} inputs to reject."
    )
    if plan.buckets.counts:
        yield from plan.buckets.describe()
    yield plan.backlog.disk.describe()
    if plan.rejected:
        yield "Would be rejected:"
        yield describe_rejections(plan.rejected_rows(), _REJECTIONS_PER_REASON)


class BucketTally:
    """How many samples each bucket has, and what it takes to fit them."""

    def __init__(self) -> None:
        self.counts: Counter[Shape] = Counter()
        self._cropped, self._enlarged, self._stretched = Spread(), Spread(), Spread()

    def add(self, sample: Sample) -> None:
        clip = sample.clip
        self.counts[clip.shape] += 1
        scales = [
            new / old for new, old in zip(clip.resized_hw, sample.source.info.size_hw, strict=True)
        ]
        self._cropped.add(1 - math.prod(clip.size_hw) / math.prod(clip.resized_hw))
        if max(scales) > 1:
            self._enlarged.add(max(scales))
        if sample.settings.fit == "stretch" and (stretch := stretch_of(sample)) > 1.01:
            self._stretched.add(stretch)

    def describe(self) -> Iterator[str]:
        yield "frames  height   width  samples"
        for (frames, height, width), count in sorted(self.counts.items()):
            yield f"{frames:6}  {height:6}  {width:6}  {count:7}"
        mean = self._cropped.total / self._cropped.count
        parts = [f"Cropped away: {mean:.0%} on average, {self._cropped.most:.0%} at most."]
        for label, factors in (("Enlarged", self._enlarged), ("Stretched", self._stretched)):
            most = f", by up to {factors.most:.2f}x" if factors.count else ""
            parts.append(f"{label}: {factors.count} samples{most}.")
        yield " ".join(parts)
