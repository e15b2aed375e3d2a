"""What large tables and time ranges cost: python -m benchmarks.tables [memory] [ranges]"""

import csv
from functools import partial
from pathlib import Path

from benchmarks.measure import cost_of, make_clip, print_pair, run_parts
from latentprep.core.location import Location
from latentprep.media.info import FrameRequest, Source
from latentprep.media.probe import probe
from latentprep.media.read import read_frames
from latentprep.sources.columns import Columns
from latentprep.sources.discover import list_items
from latentprep.sources.options import ListingOptions

_NUM_ROWS = 200_000
_NUM_FRAMES, _RANGE_FRAMES = 18_000, 81  # ten minutes, and one clip


def memory(folder: Path) -> None:
    """Against the table's rows in a list, as csv.DictReader gives them."""
    table = folder / "table.csv"
    with table.open("w", newline="") as file:
        rows = ((f"{n}.mp4", f"clip {n}, " + "word " * 100, n % 100, 30) for n in range(_NUM_ROWS))
        csv.writer(file).writerows([("video", "caption", "score", "fps"), *rows])
    baseline = cost_of(partial(_read_plainly, table), repeats=1)
    for work, where in (("All rows", None), ("One in a hundred, by --where", "score = 0")):
        columns, options = Columns.of(None, None, "caption"), ListingOptions(where=where)
        cost = cost_of(partial(list_items, folder, table, columns, None, options), repeats=1)
        print_pair(work, "MB", baseline.peak_megabytes, cost.peak_megabytes)
        print_pair(work, "CPU s", baseline.cpu_seconds, cost.cpu_seconds)


def ranges(folder: Path) -> None:
    """Against the same frames of a short file. Each range starts on a keyframe."""
    short = probe(Location(make_clip(folder / "short.mp4", "320x180", _RANGE_FRAMES)))
    long = probe(Location(make_clip(folder / "long.mp4", "320x180", _NUM_FRAMES)))
    baseline = cost_of(partial(_decode, short, 0)).cpu_seconds
    for place, first in (("start", 0), ("end", _NUM_FRAMES - 250)):
        seconds = cost_of(partial(_decode, long, first)).cpu_seconds
        print_pair(f"A range at the {place} of a long video", "CPU s", baseline, seconds)


def _read_plainly(table: Path) -> object:
    with table.open(newline="") as file:
        return list(csv.DictReader(file))


def _decode(source: Source, first: int) -> None:
    scalings = dict.fromkeys(range(first, first + _RANGE_FRAMES), (((96, 160), "bilinear"),))
    for _ in read_frames(source, FrameRequest(scalings), "pyav"):  # type: ignore[arg-type]
        pass


if __name__ == "__main__":
    run_parts({"memory": memory, "ranges": ranges})
