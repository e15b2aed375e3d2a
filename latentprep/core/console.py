"""Messages for the terminal."""

import io
import logging
import re
import sys

from tqdm import tqdm

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(label + printable(self.format(record)), file=sys.stderr)  # above any bar


def show_messages() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("latentprep")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
