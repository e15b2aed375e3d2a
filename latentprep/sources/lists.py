"""Two list files: a caption on each line of one, and a path on each line of the other."""

import logging
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from latentprep.errors import UsageError
from latentprep.sources.item import Item, make_item
from latentprep.sources.text import read_text

logger = logging.getLogger(__name__)


def read_lists(root: Path, caption_file: Path, path_file: Path, encoding: str | None) -> list[Item]:
    caption_lines, path_lines = _lines(caption_file, encoding), _lines(path_file, encoding)
    entries = [line for line in path_lines if line]
    for captions in _readings(caption_lines, path_lines):
        if len(captions) != len(entries):
            continue
        if "" in captions:
            logger.warning(
                "%s: %d blank lines are read as empty captions, the first for %s.",
                *(caption_file, captions.count(""), entries[captions.index("")]),
            )
        elif len(caption_lines) == len(path_lines) and any(
            bool(caption) != bool(entry)
            for caption, entry in zip(caption_lines, path_lines, strict=True)
        ):
            logger.warning(
                "%s and %s have blank lines in different places. They are skipped, so captions "
                "pair with paths on other lines. Check that this is right.",
                *(caption_file, path_file),
            )
        return [make_item(root, *pair) for pair in zip(entries, captions, strict=True)]
    raise UsageError(
        f"{caption_file} has {sum(map(bool, caption_lines))} captions, but {path_file} has "
        f"{len(entries)} paths. They pair line by line, so add or remove lines until they agree."
    )


def _lines(path: Path, encoding: str | None) -> list[str]:
    # Not splitlines, which also splits at characters that a caption may hold.
    lines = read_text(path, encoding).split("\n")
    return [line.strip() for line in (lines if lines[-1] else lines[:-1])]


def _readings(caption_lines: list[str], path_lines: list[str]) -> list[list[str]]:
    """Return the captions under each meaning that blank lines may have, likeliest first."""
    # Blank lines that open or close both files say nothing about captions.
    start = _num_blank_rows(caption_lines, path_lines)
    caption_lines, path_lines = caption_lines[start:], path_lines[start:]
    if end := _num_blank_rows(reversed(caption_lines), reversed(path_lines)):
        caption_lines, path_lines = caption_lines[:-end], path_lines[:-end]
    last = max((number for number, line in enumerate(caption_lines, 1) if line), default=0)
    readings = [[line for line in caption_lines if line], caption_lines[:last], caption_lines]
    if len(caption_lines) == len(path_lines):  # two columns of one sheet, with blank rows
        rows = zip(caption_lines, path_lines, strict=True)
        readings.append([caption for caption, entry in rows if caption or entry])
    return readings


def _num_blank_rows(caption_lines: Iterable[str], path_lines: Iterable[str]) -> int:
    rows = zip(caption_lines, path_lines, strict=False)
    return sum(1 for _ in takewhile(lambda row: not any(row), rows))
