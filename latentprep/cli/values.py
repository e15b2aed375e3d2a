"""Flag values, checked as they are parsed."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction


def whole_number(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?\d+", text) or int(text) < minimum:
            raise ArgumentTypeError(f"{text!r} is not a whole number of at least {minimum}")
        return int(text)

    return parse


def side(text: str) -> int:
    pixels = whole_number(16)(text)
    if excess := pixels % 16:
        raise ArgumentTypeError(
            f"{pixels} is not a multiple of 16. Use {pixels - excess} or {pixels - excess + 16}"
        )
    return pixels


def frame_count(text: str) -> int:
    frames = whole_number(1)(text)
    if frames % 4 > 1:
        below = frames // 4 * 4 + 1
        raise ArgumentTypeError(f"{frames} is neither 4k nor 4k+1. Use {below} or {below + 3}")
    return frames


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


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", text):
        raise ArgumentTypeError(f"{text!r} is none of auto, cpu, mps, cuda and cuda:N")
    return text


def encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError as error:
        raise ArgumentTypeError(f"{text!r} is no encoding. Try cp1251, gbk or shift_jis") from error
    return text
