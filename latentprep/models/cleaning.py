"""What some pipelines do to a caption before they tokenize it."""

import html
from collections.abc import Callable
from functools import cache
from types import FunctionType, SimpleNamespace


def clean(caption: str, kind: str | None) -> str:
    if kind == "wan":
        import ftfy

        return " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())
    if kind:
        scrub = _scrubber(trims_midway=kind == "llamagen")
        return scrub(scrub(caption))
    return caption


@cache
def _scrubber(trims_midway: bool) -> Callable[[str], str]:
    """Return PixArt's scrubber, as diffusers ships it."""
    from diffusers import PixArtAlphaPipeline

    scrub = PixArtAlphaPipeline._clean_caption
    if trims_midway:
        # LlamaGen differs in one step: it trims after unescaping. This copy of the function sees
        # an `html` that does so, and diffusers' own stays as it is.
        trimming = SimpleNamespace(unescape=lambda text: html.unescape(text).strip())
        scrub = FunctionType(scrub.__code__, scrub.__globals__ | {"html": trimming})
    return lambda caption: str(scrub(PixArtAlphaPipeline, caption))
