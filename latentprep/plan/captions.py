"""The final caption, and the others that a loader may draw in its place."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from latentprep.plan.settings import Settings
from latentprep.sources.item import Item, Tag

_DRAWS_PER_ORDER = 20  # a caption with few tags has few orders, so the search must end


def final_caption(caption: str, settings: Settings) -> str:
    return f"{settings.id_token} {settings.caption_prefix}{caption}".strip()


def other_captions(item: Item, settings: Settings, seed: int | None) -> tuple[str, ...]:
    """Return its tag orders, then each alternative with the tag orders of that."""
    others = list(shuffled_captions(item, settings, seed))
    for caption in item.alternatives:
        others.append(final_caption(caption, settings))
        others += shuffled_captions(replace(item, caption=caption), settings, seed)
    return tuple(others)


def shuffled_captions(item: Item, settings: Settings, seed: int | None) -> tuple[str, ...]:
    """Return up to `shuffle_tags` distinct orders, drawn from the seed and the caption alone."""
    if not settings.shuffle_tags:
        return ()
    delimiter = settings.tag_delimiter
    pieces = item.caption.split(delimiter)
    if delimiter == ",":
        pieces, delimiter = [piece.strip() for piece in pieces], ", "
    tags = item.tags or [Tag(piece) for piece in pieces if piece]
    # A caption that comes as tags opens with its main prompt, which always stays first.
    num_pinned = max(settings.keep_tags, 1 if item.tags else 0)
    pinned, loose = tags[:num_pinned], tags[num_pinned:]
    if len(loose) < 2:
        return ()

    rng = Random(f"{seed} {item.caption}")
    is_weighted = len({tag.weight for tag in loose}) > 1
    orders: dict[str, None] = {}
    for _ in range(_DRAWS_PER_ORDER * settings.shuffle_tags):
        # Sorting by these keys is a weighted draw without replacement (Efraimidis and Spirakis).
        drawn = sorted(loose, key=lambda tag: rng.random() ** (1 / tag.weight), reverse=True)
        limit = settings.max_caption_length if is_weighted else None
        orders[final_caption(_join(pinned, drawn, delimiter, limit), settings)] = None
        if len(orders) == settings.shuffle_tags:
            break
    return tuple(orders)


def _join(pinned: Sequence[Tag], drawn: Sequence[Tag], delimiter: str, limit: int | None) -> str:
    texts = [tag.text for tag in pinned if tag.text]
    for tag in drawn:
        if limit and len(delimiter.join([*texts, tag.text])) > limit:
            break
        texts.append(tag.text)
    return delimiter.join(texts)
