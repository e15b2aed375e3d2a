"""From the items of one source to drafts of their rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from latentprep.core.errors import Rejected
from latentprep.plan.keys import Artifact
from latentprep.plan.sample import Sample
from latentprep.prepare.probe_cache import ProbeCache
from latentprep.prepare.rules import Rules
from latentprep.sources.item import Item
from latentprep.store.naming import Draft, RelativePaths


class Drafted(NamedTuple):
    """What one item comes to."""

    drafts: Sequence[Draft] = ()
    samples: Sequence[Sample] = ()  # one for each draft, unless those are of text alone
    rejection: Rejected | None = None
    for_later: Sequence[Artifact] = ()  # to be made although no row names them


Drafter = Callable[[Sequence[Item]], Iterator[Drafted]]


def draft_samples(
    rules: Rules, probes: ProbeCache, relative: RelativePaths, items: Sequence[Item]
) -> Iterator[Drafted]:
    for item in items:
        try:
            samples = rules.planner.samples_of(item, probes.probe_of)
        except Rejected as error:
            yield Drafted(rejection=error)
            continue
        if failure := probes.failure_of(samples, rules.outputs):
            yield Drafted(rejection=failure.about(item.source))
        else:
            yield Drafted([Draft.of(one, rules.outputs, relative) for one in samples], samples)
