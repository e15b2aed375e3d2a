"""Warnings about a plan that is valid, but may not be what the user meant."""

from collections.abc import Iterator, Sequence

from latentprep.plan.sample import Sample

_MAX_SPEED_CHANGE = 0.25


def advise(samples: Sequence[Sample]) -> Iterator[str]:
    clips = [sample for sample in samples if len(sample.clip.frames) > 1]
    yield from _about_speed(clips)
    yield from _about_lengths(clips)
    used = {sample.clip.size_hw for sample in samples}
    listed = {
        size
        for sample in samples
        for size, _ in sample.settings.listed_buckets
        if sample.settings.size_rule == "listed"
    }
    if unused := sorted(listed - used):
        sizes = ", ".join(f"{width}x{height}" for height, width in unused)
        yield f"No sample has these size_buckets: {sizes}. A source takes only one of them."


def _about_speed(clips: Sequence[Sample]) -> Iterator[str]:
    ways_out = {
        True: ("--clip_mode stride", "--clip_mode head or cover"),
        False: ("Taking every frame", "A right source_fps, or --target_fps,"),
    }
    for is_stride, (cause, way_out) in ways_out.items():
        speeds = [
            float(sample.settings.target_fps / sample.clip.fps)
            for sample in clips
            if (sample.settings.clip_mode == "stride") == is_stride and sample.clip.fps
        ]
        if changed := [speed for speed in speeds if abs(speed - 1) > _MAX_SPEED_CHANGE]:
            span = " to ".join(dict.fromkeys(f"{s:.2g}x" for s in (min(changed), max(changed))))
            yield (
                f"{cause} changes the speed of motion in {len(changed)} clips: at the target rate "
                f"they play at {span}. {way_out} keeps the real speed."
            )
    if repeating := sum(len(set(s.clip.frames)) < len(s.clip.frames) for s in clips):
        yield f"{repeating} clips repeat frames, as their source is slower than --target_fps."


def _about_lengths(clips: Sequence[Sample]) -> Iterator[str]:
    for sample in clips:
        cap, longest = sample.settings.max_num_frames, max(sample.settings.frame_buckets)
        is_capped = cap and len(sample.clip.frames) < longest <= sample.source.info.num_frames
        if is_capped and sample.settings.clip_mode == "stride":
            yield f"No video takes {longest} frames while --max_num_frames is {cap}."
            break
    odd = [
        sample
        for sample in clips
        if (stride := sample.settings.geometry.trained_stride)
        and len(sample.clip.frames) % stride != 1
    ]
    if odd:
        lengths = ", ".join(map(str, sorted({len(sample.clip.frames) for sample in odd})))
        rule = f"{odd[0].settings.geometry.trained_stride}k+1"
        yield f"Clips of {lengths} frames can be encoded, but the model was trained on {rule}."
