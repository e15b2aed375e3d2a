"""What some pipelines do to a caption before they tokenize it."""

import html
import inspect
import re
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

_TRIMMING_HTML = SimpleNamespace(unescape=lambda text: html.unescape(text).strip())
_QUOTATION = re.compile(r'"[^"\n]*"|“[^”\n]*”')


def clean(caption: str, kind: str | None) -> str:
    if kind == "wan":
        import ftfy

        return " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())
    if kind == "flux2":
        return caption.replace("[IMG]", "")  # Mistral's token for a picture
    if kind == "space if empty":
        return caption or " "
    if kind == "quotations":  # the words that are to be drawn, each once
        texts = dict.fromkeys(quoted[1:-1] for quoted in _QUOTATION.findall(caption))
        return "".join(f'Text "{text}". ' for text in texts)
    if kind == "strip":
        return caption.strip()
    if not kind:
        return caption
    from diffusers import PixArtAlphaPipeline as pipeline

    # LlamaGen cleans as PixArt does, except that it also trims the text after unescaping HTML.
    trimming = patch.object(inspect.getmodule(pipeline), "html", _TRIMMING_HTML)
    with trimming if kind == "llamagen" else nullcontext():
        return str(pipeline._clean_caption(pipeline, pipeline._clean_caption(pipeline, caption)))
