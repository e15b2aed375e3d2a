"""Shorthands for checking the numbers and choices that callers and rows give."""

import math
from collections.abc import Sequence
from typing import Any

from latentprep.core import values


def whole(name: str, value: Any, least: int = 1) -> int:
    return int(values.checked(name, value, values.whole_number(least)))


def amount(name: str, value: Any, most: float = math.inf) -> float:
    return float(values.checked(name, value, values.up_to(most)))


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    return str(values.checked(name, value, values.one_of(choices)))
