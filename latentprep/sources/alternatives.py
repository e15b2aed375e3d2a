"""--caption_alternatives: a clip's captions become one sample, of which each use draws one."""

import logging
from dataclasses import replace

from latentprep.sources.item import Item, Listing

logger = logging.getLogger(__name__)


def with_alternatives(listing: Listing) -> Listing:
    """Join the items that differ only in their captions and kept columns. The first one stays."""
    groups: dict[object, tuple[Item, dict[str, None]]] = {}
    for position, item in enumerate(listing.items):
        is_apart = item.problem or item.tags
        key = position if is_apart else replace(item.with_caption(""), columns=())
        lines = item.caption.split("\n") if item.has_caption_file else [item.caption]
        captions = (item.with_caption(line).caption for line in (*lines, *item.alternatives))
        groups.setdefault(key, (item, {}))[1].update(dict.fromkeys(filter(None, captions)))
    items = [
        replace(item, caption=next(iter(captions), ""), alternatives=tuple(captions)[1:])
        for item, captions in groups.values()
    ]
    if not any(item.alternatives for item in items):
        logger.warning("--caption_alternatives has no effect: no sample has several captions.")
    return replace(listing, items=items)
