"""The export command."""

import logging
from functools import partial

from latentprep.core.console import printable
from latentprep.tools.export.mirror import mirror
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.registry import load_format
from latentprep.tools.export.source import ExportSource

logger = logging.getLogger(__name__)


def export(options: ExportOptions) -> int:
    folder, target = ExportSource(options.folder, options.dataset), load_format(options.format)
    target.check(folder, options)
    plan = partial(target.plan, folder, options)
    changes = mirror(folder.root, options.to, options.format, plan)
    if left_out := folder.inventory.kinds.difference(target.kinds(folder)):
        names = ", ".join(sorted(kind.name for kind in left_out))
        logger.warning(
            "These tensors are left out, since this format has no place for them: %s.", names
        )
    if len(sets := folder.inventory.datasets) > 1:
        names = ", ".join(sorted(map(repr, sets)))
        logger.warning("The sets %s are exported together. --dataset takes one of them.", names)
    for caveat in filter(
        None, (*target.caveats(folder, options), folder.description["model"]["caveat"])
    ):
        logger.warning("%s", caveat)
    if changes.strays:
        logger.warning(
            "Files that this export did not write lie among its own, where a trainer would read "
            "them too: %d, such as %s. Move them away if they are not meant for training.",
            len(changes.strays),
            options.to / min(changes.strays),
        )
    summary = (
        f"{folder.inventory.num_rows} samples are in {options.to}: {changes.num_to_write} files "
        f"written, {len(changes.current)} reused, {changes.num_dropped} removed."
    )
    print(printable(summary))
    return 0
