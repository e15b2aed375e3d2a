"""The export command."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import cast

from latentprep.core.console import printable
from latentprep.tools.export.mirror import Changes, Place, check_place, mirror
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.registry import Format, InPlaceFormat, load_format
from latentprep.tools.export.source import ExportSource

logger = logging.getLogger(__name__)


def export(options: ExportOptions, listed: Sequence[Place] = ()) -> int:
    """`listed` are the places of a job's inputs. One that has no row left is emptied."""
    folder, target = ExportSource(options.folder, options.dataset), load_format(options.format)
    target.check(folder, options)
    places = {place.root: place for place in (*listed, *_places(target, folder, options))}
    for place in () if options.to else places.values():  # so that none changes unless all can
        check_place(folder.root, place)
    changes = {root: mirror(folder.root, place) for root, place in places.items()}
    if left_out := folder.inventory.kinds.difference(target.kinds(folder)):
        names = ", ".join(sorted(kind.name for kind in left_out))
        logger.warning(
            "These tensors are left out, since this format has no place for them: %s.", names
        )
    if options.to and len(sets := folder.inventory.datasets) > 1:  # in place, configs part them
        names = ", ".join(sorted(map(repr, sets)))
        logger.warning("The sets %s are exported together. --dataset takes one of them.", names)
    for caveat in filter(
        None, (*target.caveats(folder, options), folder.description["model"]["caveat"])
    ):
        logger.warning("%s", caveat)
    if strays := [root / name for root, one in changes.items() for name in one.strays]:
        logger.warning(
            "Files that this export did not write lie among its own, where a trainer would read "
            "them too: %d, such as %s. Move them away if they are not meant for training.",
            len(strays),
            min(strays),
        )
    print(printable(_summary(folder.inventory.num_rows, changes)))
    return 0


def _places(target: Format, folder: ExportSource, options: ExportOptions) -> Sequence[Place]:
    if options.to:
        return [Place(options.to, options.format, plan=partial(target.plan, folder, options))]
    return cast(InPlaceFormat, target).places(folder)


def _summary(num_rows: int, changes: dict[Path, Changes]) -> str:
    counts = ((one.num_to_write, len(one.current), one.num_dropped) for one in changes.values())
    written, reused, removed = map(sum, zip(*counts, strict=True))
    first, *others = changes
    where = f"{first} and {len(others)} more" if others else first
    return (
        f"{num_rows} samples are in {where}: {written} files written, {reused} reused, "
        f"{removed} removed."
    )
