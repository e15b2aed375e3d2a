"""--path_template: a path with a row's cells in it, such as {page_dir}/{videoid}.mp4."""

import re
from collections.abc import Callable

from latentprep.core.values import Rule

_FIELD = re.compile(r"\{([^{}:]+)(?::0(\d\d?)d?)?\}")  # {id:06d} pads with zeros

PATH_TEMPLATE = Rule(
    "a path with columns in braces, such as '{videoID}.mp4' or '{index:06d}.mp4'",
    str,
    lambda text: _FIELD.search(text) and not set("{}") & set(_FIELD.sub("", text)),
    "TEMPLATE",
)


def fields_of(template: str) -> list[str]:
    return [field[1] for field in _FIELD.finditer(template)]


def filled(template: str, cell_of: Callable[[str], str]) -> str:
    """Return the path, or no text if a cell is empty."""
    if not all(map(cell_of, fields_of(template))):
        return ""
    return _FIELD.sub(lambda field: cell_of(field[1]).zfill(int(field[2] or 0)), template)
