"""HTML in which every plain string is text. Only `tag` makes markup."""

import html
from collections.abc import Iterable

from latentprep.core.console import printable

_VOID_TAGS = ("img", "input")


class Markup(str):
    """Text that is already HTML."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *children: Content, **attributes: str | float | bool | None) -> Markup:
    """Make an element. `name` may end in classes, as in "p.note". In attributes, _ stands for -."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)) or None} | attributes
    written = "".join(
        f" {key.rstrip('_').replace('_', '-')}" + ("" if value is True else f'="{_text(value)}"')
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    rest = "" if name in _VOID_TAGS else f"{join(children)}</{name}>"
    return Markup(f"<{name}{written}>{rest}")


def join(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    return Markup(_text(content) if isinstance(content, str) else "".join(map(join, content or ())))


def section(name: str, title: str, note: Content, *content: Content) -> Markup:
    return tag("section", tag("header", tag("h2", title), tag("p.note", note)), content, id=name)


def percent(share: float) -> str:
    """Return a length for CSS or SVG."""
    return f"{100 * share:.2f}%"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _text(value: object) -> str:
    return html.escape(printable(str(value).replace("\t", " ")))
