"""Checks of the numbers and choices that callers and rows give."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from latentprep.core.errors import UsageError


def whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def amount(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not 0 <= float(value) <= most:
        bounds = "of at least 0" if most == math.inf else f"from 0 to {most}"
        raise UsageError(f"{name} is {value!r}, but must be a number {bounds}.")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}. Use one of {', '.join(map(repr, choices))}.")
    return str(value)
