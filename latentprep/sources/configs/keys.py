"""Check a config table's keys and values, and find the paths in it."""

import logging
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from latentprep.core.errors import UsageError
from latentprep.sources.item import locate

logger = logging.getLogger(__name__)

# Returns the value in its proper type, or raises ValueError with what it should have been.
Reader = Callable[[Any], Any]

BACKSLASH_ADVICE = (
    'Between double quotes a backslash starts an escape, as in "\\t" for a tab. '
    "Write Windows paths with forward slashes, or double each backslash"
)


@dataclass(frozen=True)
class Keys:
    readers: Mapping[str, Reader]
    ignored: Collection[str] = ()  # known, and of no effect on a cache
    unsupported: Collection[str] = ()  # would change the result

    def read(self, table: object, where: str) -> dict[str, Any]:
        if not isinstance(table, dict):
            raise UsageError(f"{where}: should be a table of keys and values. Correct it.")
        values = {}
        for key, value in table.items():
            if key in self.readers and value not in (None, ""):
                try:
                    values[key] = self.readers[key](value)
                except ValueError as error:
                    shown = repr(value)[:80] if not isinstance(value, dict) else "a table"
                    raise UsageError(f"{where}: {key} is {shown}, but must be {error}.") from error
            elif key in self.unsupported and value not in (None, False, ""):
                raise unsupported(key, where)
            elif key not in (known := [*self.readers, *self.ignored, *self.unsupported]):
                (nearest,) = get_close_matches(str(key), known, n=1, cutoff=0)
                logger.warning(
                    "%s: the unknown key %s is ignored. The nearest is %s.", where, key, nearest
                )
        return values


def unsupported(key: str, where: str) -> UsageError:
    return UsageError(
        f"{where}: {key} is not supported, and the cache would be wrong without it. "
        "Remove the key if you can train without it."
    )


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def switch(value: Any) -> bool:
    word = str(value).lower() if isinstance(value, bool | str) else ""
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on")


def _number(wanted: str, is_valid: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(wanted) from error
        if not math.isfinite(number) or not is_valid(number):
            raise ValueError(wanted)
        return int(number) if number.is_integer() else number

    return read


positive = _number("a number above 0", lambda number: number > 0)
non_negative = _number("a number of 0 or more", lambda number: number >= 0)
share = _number("a number from 0 to 1", lambda number: 0 <= number <= 1)
count = _number("a whole number of 0 or more", lambda number: number >= 0 and number.is_integer())
size = _number("a whole number above 0", lambda number: number > 0 and number.is_integer())


def one_of(choices: Mapping[str, Any]) -> Reader:
    def read(value: Any) -> Any:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[value]

    return read


def list_of(member: Reader, length: int | None = None) -> Reader:
    def read(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list) or not value or len(value) != (length or len(value)):
            raise ValueError(f"a list of {length or 'one or more'} values")
        try:
            return tuple(map(member, value))
        except ValueError as error:
            raise ValueError(f"a list in which each value is {error}") from error

    return read


def number_or_pair(single: Reader, combine: Callable[[int, int], Any]) -> Reader:
    """Read a number, or a [width, height] pair."""
    return lambda value: (
        combine(*list_of(size, 2)(value)) if isinstance(value, list) else single(value)
    )


def base_of(entry: str, config: Path) -> Path:
    """Return what a path is relative to: the working directory, or failing that the config's."""
    is_here, is_beside = (os.path.lexists(locate(base, entry)) for base in (Path(), config.parent))
    return config.parent if is_beside and not is_here else Path()


def find(entry: str, config: Path, where: str) -> Path:
    """Return a folder or list that the config needs."""
    path = locate(base_of(entry, config), entry)
    if not os.path.lexists(path):
        advice = "Correct the path" if entry.isprintable() else BACKSLASH_ADVICE
        raise UsageError(f"{where}: {entry!r} does not exist. {advice}.")
    return path
