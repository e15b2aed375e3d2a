"""Flag values, checked as they are parsed."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

from latentprep.core.errors import UsageError
from latentprep.core.systems import local_path


def whole_number(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?\d+", text) or int(text) < minimum:
            raise ArgumentTypeError(f"{text!r} is not a whole number of at least {minimum}")
        return int(text)

    return parse


def _number(text: str) -> Fraction:
    if not re.fullmatch(r"\d*\.?\d+(/[1-9]\d*|[eE][+-]?\d)?|\d+\.", text) or {".", "/"} <= set(
        text
    ):
        raise ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 0.5 or 30000/1001")
    return Fraction(text)


def chance(text: str) -> float:
    if _number(text) > 1:
        raise ArgumentTypeError(f"{text} is not between 0 and 1")
    return float(_number(text))


def rate(text: str) -> Fraction:
    fps = _number(text).limit_denominator(1001)
    if not 0 < fps <= 1000:
        raise ArgumentTypeError(f"{text} is not a frame rate above 0 and up to 1000")
    return fps


def seconds(text: str) -> float:
    if _number(text) < 1:
        raise ArgumentTypeError(f"{text} is under 1 second")
    return float(_number(text))


def shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1, such as 0/8")
    return int(match[1]), int(match[2])


def ratio(text: str) -> float:
    width, colon, height = text.partition(":")
    numbers = _number(width), _number(height) if colon else 1
    if not all(numbers):
        raise ArgumentTypeError(f"{text} is not a ratio above 0, such as 1.5 or 16:9")
    return float(numbers[0] / numbers[1])


def dtype(text: str) -> str:
    names = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
    if text not in (*names, *names.values()):
        raise ArgumentTypeError(f"{text!r} is none of fp32, fp16 and bf16")
    return names.get(text, text)


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|(cuda|xpu)(:(0|[1-9]\d?))?", text):
        raise ArgumentTypeError(f"{text!r} is none of auto, cpu, mps, cuda, cuda:N, xpu and xpu:N")
    return text


def encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError as error:
        raise ArgumentTypeError(f"{text!r} is no encoding. Try cp1251, gbk or shift_jis") from error
    return text


def path(text: str) -> Path:
    try:
        return local_path(text)
    except UsageError as error:
        raise ArgumentTypeError(str(error)) from error
