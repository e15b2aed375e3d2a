"""Finding cuts and bars, against a plain decode: python -m benchmarks.curation [PART...]"""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av

from benchmarks.measure import cost_of, make_clip, print_pair, run_parts
from latentprep.core.location import Location
from latentprep.media.bars import find_bars
from latentprep.media.cuts import find_cuts
from latentprep.media.info import Source
from latentprep.media.probe import probe

_SIZES = ("640x360", "1280x720", "1920x1080")


def _decode(path: Path) -> None:
    """Every frame, neither scaled nor converted."""
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        deque(container.decode(video=0), maxlen=0)


def _cuts(source: Source) -> None:
    find_cuts(source, range(source.info.num_frames))


def _bars(source: Source) -> None:
    find_bars(source, [range(source.info.num_frames)])


def measure(name: str, find: Callable[[Source], None], folder: Path) -> None:
    for size in _SIZES:
        path = make_clip(folder / f"{size}.mp4", size)
        works = partial(find, probe(Location(path))), partial(_decode, path)
        seconds = (cost_of(work).cpu_seconds for work in works)
        print_pair(f"{name} in 200 frames of {size}", "CPU s", *seconds)


if __name__ == "__main__":
    run_parts(
        {"cuts": partial(measure, "Cuts", _cuts), "bars": partial(measure, "Bars", _bars)},
        ("Finding them", "A plain decode"),
    )
