"""Probe the files that no earlier run has, on all ranks."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from latentprep.core.errors import Rejected
from latentprep.engine.tasks import ProbeTask, probe_file
from latentprep.media.info import Source
from latentprep.prepare.probe_cache import shared_stamps
from latentprep.prepare.share import Share

PROBES = "probing"  # the task queue

Probes = list[tuple[ProbeTask, Source | Rejected]]

_RESULTS = "probes"
_SECONDS_BETWEEN_RESULTS = 0.5


def probe(share: Share) -> None:
    """Each rank offers the probes that its parts need, and gets their results from any rank."""
    rank, ranks, cache = share.rank, share.rank.ranks, share.probes

    def take(*, to_the_end: bool) -> None:
        for probes in ranks.collect(_RESULTS, to_the_end=to_the_end):
            for one in probes:
                cache.remember_probe(*one)
            share.save_memo()  # probing a large set takes hours, and may be cut short

    with rank.stopwatch.time("planning"):
        tasks = cache.tasks(ranks.agree("stamps", cache.stamps(), shared_stamps))
        counts = ranks.agree("probe counts", len(tasks))
        ranks.expect(PROBES, [owner for owner, count in enumerate(counts) if count])
        rank.offer(PROBES, (task for _, task in tasks.pairs()), sum(counts))
    if not any(counts):
        return
    with rank.progress({PROBES: sum(counts)}), rank.stopwatch.time("probing"):
        with rank.decoders(probe_file, PROBES, capacity=16) as results:
            for batch in _batches(results):
                for owner, probes in batch.items():
                    ranks.send(_RESULTS, probes, to=owner)
                ranks.add(PROBES, sum(map(len, batch.values())))
                take(to_the_end=False)
        ranks.finish_sending(_RESULTS)
        take(to_the_end=True)
    if not share.options.dry_run:
        share.folder.memo.reload()


def _batches(results: Iterable[tuple[ProbeTask, Source | Rejected]]) -> Iterator[dict[int, Probes]]:
    """By owner."""
    batch, start = defaultdict(list), time.monotonic()
    for task, result in results:
        batch[task.owner].append((task, result))
        if time.monotonic() - start > _SECONDS_BETWEEN_RESULTS:
            yield batch
            batch, start = defaultdict(list), time.monotonic()
    if batch:
        yield batch
