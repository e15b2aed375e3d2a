"""Probe the files that no earlier run has, on all ranks."""

import time
from collections.abc import Callable, Iterable, Iterator

from latentprep.core.errors import Rejected
from latentprep.engine.rank import Rank
from latentprep.engine.tasks import ProbeTask, probe_file
from latentprep.media.info import Source

PROBES = "probing"  # the task queue

Probes = list[tuple[ProbeTask, Source | Rejected]]

_RESULTS = "probes"
_SECONDS_BETWEEN_RESULTS = 0.5


def probe_files(rank: Rank, take: Callable[[Probes], None] | None = None) -> None:
    """Probe this rank's share. The leader gives `take`, and gets all results as they come."""
    ranks = rank.ranks
    with rank.stopwatch.time("probing"):
        with rank.decoders(probe_file, PROBES, capacity=16) as results:
            for batch in _batches(results):
                ranks.send(_RESULTS, batch)
                ranks.add(PROBES, len(batch))
                if take:
                    for arrived in ranks.collect(_RESULTS):
                        take(arrived)
        ranks.finish_sending(_RESULTS)
        if take:
            for arrived in ranks.collect(_RESULTS, to_the_end=True):
                take(arrived)


def _batches(results: Iterable[tuple[ProbeTask, Source | Rejected]]) -> Iterator[Probes]:
    batch, start = [], time.monotonic()
    for result in results:
        batch.append(result)
        if time.monotonic() - start > _SECONDS_BETWEEN_RESULTS:
            yield batch
            batch, start = [], time.monotonic()
    if batch:
        yield batch
