"""Find the clips that hold a cut. That takes their sources, since no row records one."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from latentprep.core.errors import Rejected
from latentprep.media.looks import CutsLook, try_look
from latentprep.store.reader import FolderReader
from latentprep.store.schema import Row
from latentprep.tools.recorded import recorded_source
from latentprep.tools.report.pixels import attempt

_THREADS = 4
_CONTEXT = 5  # frames on each side of a clip, which tell a cut from a flash


def search_for_cuts(folder: FolderReader, rows: Mapping[int, Row]) -> dict[int, bool]:
    """Tell whether each clip holds one. A row whose source cannot be read has no answer."""

    def search(numbers: list[int]) -> dict[int, bool]:
        source = attempt(recorded_source, folder, rows[numbers[0]])
        if isinstance(source, Rejected):
            return {}
        spans = {n: (rows[n].clip.frames[0], rows[n].clip.frames[-1]) for n in numbers}
        found = {}
        for first, last in set(spans.values()):  # several sizes may have the same
            stop = min(last + 1 + _CONTEXT, source.info.num_frames)
            cuts = try_look(CutsLook(source, range(max(first - _CONTEXT, 0), stop)))
            if not isinstance(cuts, Rejected):
                found[first, last] = any(first < cut <= last for cut in cuts)
        return {number: found[span] for number, span in spans.items() if span in found}

    by_source = defaultdict(list)
    for number, row in rows.items():
        assert row.origin
        by_source[row.source, row.origin.sha256].append(number)
    with ThreadPoolExecutor(_THREADS) as pool:
        done = pool.map(search, by_source.values())
        shown = tqdm(done, "cuts", len(by_source), leave=False, disable=None, unit=" sources")
        return {number: holds for answers in shown for number, holds in answers.items()}
