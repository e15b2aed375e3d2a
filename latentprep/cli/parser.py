"""What all commands' parsers share."""

import argparse
import logging
import os
import time
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

logger = logging.getLogger(__name__)


class _Store(argparse.Action):
    """Keeps a flag's last value, as argparse does, but not in silence."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        earlier = parser.given.setdefault(self.dest, values)
        if earlier != values and os.environ.get("RANK", "0") == "0":
            advice = " To give several, put them after one flag." * isinstance(values, list)
            logger.warning("%s is given more than once, and only the last counts.%s", flag, advice)
        parser.given[self.dest] = values
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """Takes `-` and `_` alike in flags, and reports a mistake once, in one line."""

    def __init__(self, *, keep_lines: bool = False, **options: Any) -> None:
        if keep_lines:
            options["formatter_class"] = argparse.RawDescriptionHelpFormatter
        # An abbreviation that works today would break with the next flag.
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _Store)
        self.given: dict[str, Any] = {}

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        arguments = [_with_underscores(argument) for argument in arguments]
        for flag in flags_in(arguments):
            if flag not in self._option_string_actions:
                near = get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.5)
                self.error(f"{flag} is not a flag" + "".join(f"; {n} is the nearest" for n in near))
        return self.parse_args(arguments)

    def error(self, message: str) -> NoReturn:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # torchrun ends every rank when one exits, so let rank 0 speak first
            self.exit(2)
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def flags_in(arguments: Sequence[str]) -> list[str]:
    names = (_with_underscores(argument).partition("=")[0] for argument in arguments)
    return [name for name in names if name.startswith("--") and " " not in name]


def _with_underscores(argument: str) -> str:
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"
