"""The export command."""

import logging
from functools import partial

from latentprep.console import printable
from latentprep.tools.export.cache import Cache
from latentprep.tools.export.mirror import mirror
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.registry import load_format

logger = logging.getLogger(__name__)


def export(options: ExportOptions) -> int:
    cache, target = Cache(options.folder), load_format(options.format)
    target.check(cache, options)
    changes = mirror(options.to, options.format, partial(target.plan, cache, options))
    for caveat in filter(None, (*target.caveats(cache, options), cache.info["model"]["caveat"])):
        logger.warning("%s", caveat)
    summary = (
        f"{cache.census.num_rows} samples are in {options.to}: {changes.num_to_write} files "
        f"written, {len(changes.current)} reused, {changes.num_dropped} removed."
    )
    print(printable(summary))
    return 0
