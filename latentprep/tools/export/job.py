"""The export command."""

import logging
from functools import partial

from latentprep.core.console import printable
from latentprep.tools.export.cache import Cache
from latentprep.tools.export.mirror import mirror
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.registry import load_format

logger = logging.getLogger(__name__)


def export(options: ExportOptions) -> int:
    cache, target = Cache(options.folder), load_format(options.format)
    target.check(cache, options)
    plan = partial(target.plan, cache, options)
    changes = mirror(cache.root, options.to, options.format, plan)
    for caveat in filter(None, (*target.caveats(cache, options), cache.info["model"]["caveat"])):
        logger.warning("%s", caveat)
    if changes.strays:
        logger.warning(
            "Files that this export did not write lie among its own, where a trainer would read "
            "them too: %d, such as %s. Move them away if they are not meant for training.",
            len(changes.strays),
            options.to / min(changes.strays),
        )
    summary = (
        f"{cache.census.num_rows} samples are in {options.to}: {changes.num_to_write} files "
        f"written, {len(changes.current)} reused, {changes.num_dropped} removed."
    )
    print(printable(summary))
    return 0
