"""Put the sections into the page, with its style and script."""

import base64
import hashlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from latentprep.core.version import __version__
from latentprep.tools.report.markup import Markup, count_of, join, tag


def page(
    root: Path, info: dict[str, Any], totals: Markup, sections: Mapping[str, Markup | None]
) -> str:
    """`sections` go by their ids, and None leaves one out."""
    script, model, root = _asset("report.js"), info.get("model") or {}, root.resolve()
    dtype = (info.get("latents") or {}).get("dtype")
    made_with = [model.get("id"), model.get("family"), dtype] if model else ["No model was used"]
    return Template(_asset("page.html")).substitute(
        title=join("/".join(root.parts[1:][-2:])),
        made_with=join(tag("span", fact) for fact in dict.fromkeys(made_with) if fact),
        caveats=join(tag("p.caveat", caveat) for caveat in _caveats(info)),
        time=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        links=join(tag("a", name.title(), href=f"#{name}") for name in sections if sections[name]),
        content=join([totals, *sections.values()]),
        version=__version__,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _caveats(info: dict[str, Any]) -> Iterator[str]:
    if caveat := (info.get("model") or {}).get("caveat"):
        yield caveat
    if shard := info.get("shard"):
        yield f"This is shard {shard['index']}/{shard['count']} alone."
    if withdrawn := info.get("num_withdrawn"):
        yield f"Unfinished: it lacks {count_of(withdrawn, 'sample')} until its job is run again."


def _asset(name: str) -> str:
    return files("latentprep.tools.report").joinpath(name).read_text("utf-8")
