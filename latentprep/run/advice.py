"""Warnings about a plan that is valid, but may not be what the user meant."""

from collections.abc import Iterator, Sequence

from latentprep.plan.sample import Sample

_MAX_SPEED_CHANGE = 0.25


def advise(samples: Sequence[Sample]) -> Iterator[str]:
    clips = [sample for sample in samples if len(sample.clip.frames) > 1]
    speeds = [
        float(sample.settings.target_fps / sample.clip.fps)
        for sample in clips
        if sample.settings.clip_mode == "stride" and sample.clip.fps
    ]
    if changed := [speed for speed in speeds if abs(speed - 1) > _MAX_SPEED_CHANGE]:
        extremes = " to ".join(dict.fromkeys(f"{s:.2g}x" for s in (min(changed), max(changed))))
        yield (
            f"--clip_mode stride changes the speed of motion in {len(changed)} clips: at "
            f"--target_fps they play at {extremes}. --clip_mode head or cover keeps the real speed."
        )
    if repeating := sum(len(set(s.clip.frames)) < len(s.clip.frames) for s in clips):
        yield f"{repeating} clips repeat frames, as their source is slower than --target_fps."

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
