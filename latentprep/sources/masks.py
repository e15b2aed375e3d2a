"""OneTrainer keeps a picture's mask and conditioning image beside it. Neither is a sample."""

import logging
from collections.abc import Iterable

from latentprep.sources.item import Item
from latentprep.sources.names import stem_of

logger = logging.getLogger(__name__)

_STEM_ENDINGS = ("-masklabel", "-condlabel")


def without_masks(scanned: Iterable[Item]) -> list[Item]:
    samples, masks = list[Item](), list[Item]()
    for item in scanned:
        (masks if stem_of(item.name).endswith(_STEM_ENDINGS) else samples).append(item)
    if masks:
        logger.warning(
            "%d files, such as %s, are named as OneTrainer's masks or conditioning images, and "
            "are skipped. To use one as a sample, rename it or list it in a table.",
            *(len(masks), masks[0].source),
        )
    return samples
