"""Probe the files that no earlier run has, on all ranks."""

import time
from collections.abc import Callable, Iterable, Iterator

from latentprep.core.errors import Rejected
from latentprep.engine.rank import Rank
from latentprep.engine.tasks import ProbeTask, probe_file
from latentprep.media.info import Source
from latentprep.prepare.probe_cache import ProbeCache
from latentprep.prepare.setup import Setup
from latentprep.store.scratch import DiskDict

PROBES = "probing"  # the task queue

Probes = list[tuple[ProbeTask, Source | Rejected]]

_RESULTS = "probes"
_SECONDS_BETWEEN_RESULTS = 0.5


def lead_probing(rank: Rank, setup: Setup) -> ProbeCache:
    """Have the ranks probe what is new. The cache that is returned knows every input."""
    options, folder = setup.options, setup.folder
    cache = ProbeCache(folder.memo, trust=not options.regenerate_cache)

    def take(probes: Probes) -> None:
        keys = [cache.remember_probe(*probe) for probe in probes]
        if not options.dry_run:  # probing a large set takes hours, and may be cut short
            folder.memo.append(filter(None, keys))

    with rank.stopwatch.time("planning"):
        needs_media = not options.text_only or options.model.image_template or folder.has_pixels()
        tasks: DiskDict[int, ProbeTask] = DiskDict()  # in listed order, which is a shard's own
        needed = cache.probes_needed(setup.locations() if needs_media else ())
        tasks.update(enumerate(_each_once(needed)))
        num_tasks = len(tasks)
        rank.offer(PROBES, (task for _, task in tasks.pairs()), num_tasks)
    with rank.progress({PROBES: num_tasks}):
        probe_share(rank, take)
    return cache


def probe_share(rank: Rank, take: Callable[[Probes], None] | None = None) -> None:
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


def _each_once(tasks: Iterable[ProbeTask]) -> Iterator[ProbeTask]:
    seen: DiskDict[str, None] = DiskDict()
    for task in tasks:
        if (name := str(task)) not in seen:
            seen[name] = None
            yield task


def _batches(results: Iterable[tuple[ProbeTask, Source | Rejected]]) -> Iterator[Probes]:
    batch, start = [], time.monotonic()
    for result in results:
        batch.append(result)
        if time.monotonic() - start > _SECONDS_BETWEEN_RESULTS:
            yield batch
            batch, start = [], time.monotonic()
    if batch:
        yield batch
