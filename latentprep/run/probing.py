"""Probe the files that no earlier run has, on all ranks."""

from pathlib import Path

from latentprep.errors import Rejected
from latentprep.media.info import Source
from latentprep.run.rank import Rank
from latentprep.run.tasks import probe_file

PROBES = "probing"  # the task queue


def probe_files(rank: Rank) -> list[dict[Path, Source | Rejected]]:
    """Probe this rank's share. The leader gets every rank's."""
    probes = {}
    with rank.stopwatch.time("probing"):
        with rank.decoders(probe_file, PROBES, capacity=16) as results:
            for path, result in results:
                probes[path] = result
                rank.ranks.add(PROBES, 1)
        return rank.ranks.gather("probes", probes)
