"""Check that captions were encoded as a trainer does it, or print the command that would."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentprep.core.errors import UsageError
from latentprep.core.systems import command_line
from latentprep.models.family import Family
from latentprep.models.request import ModelRequest
from latentprep.tools.export.source import ExportSource
from latentprep.tools.recorded import text_options

# The printed command leaves these out, since they only affect the pixels.
_PIXEL_OPTIONS = (
    "save_latents_and_embeddings",
    "save_image_latents",
    "no_save_videos",
    "decoder",
    "fit",
    "random_flip",
    "use_tiling",
    "whole_clips",
    "vae_dtype",
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Recipe:
    """How a trainer encodes captions. None of them uses an image template."""

    trainer: str
    max_tokens: int
    masked: bool

    def changes_to(self, request: ModelRequest, family: Family) -> dict[str, Any]:
        """Return the flags that a job lacks for this recipe, or refuse one that defeats it."""
        usual, mask = family.text[-1], "on" if self.masked else "off"
        changes: dict[str, Any] = {}
        if usual.max_tokens != self.max_tokens:
            changes["max_sequence_length"] = self.max_tokens
        if usual.is_t5 and usual.masked != self.masked:
            changes["text_mask"] = mask
        is_wrong = {
            "max_sequence_length": request.max_sequence_length not in (None, self.max_tokens),
            "text_mask": usual.is_t5 and request.text_mask not in (None, mask),
            "image_template": request.image_template,
        }
        for flag in filter(is_wrong.get, is_wrong):
            raise UsageError(f"--{flag} does not suit this export: {self}. Remove the flag.")
        return changes

    def __str__(self) -> str:
        return (
            f"{self.trainer} encodes {self.max_tokens} tokens with{'' if self.masked else 'out'} "
            "an attention mask, one way for clips and stills"
        )

    def check(self, folder: ExportSource) -> None:
        """Refuse a folder in which any caption would differ from the trainer's own encoding."""
        text, options = folder.description["text"], text_options(folder.info)
        faults, fix = [], dict[str, Any]()
        if text["encoded_with_mask"] != self.masked:
            faults.append(f"{'without' if self.masked else 'with'} an attention mask")
            fix["text_mask"] = "on" if self.masked else "off"
        # Behind a mask, the length matters only to a caption that one of the two would cut.
        is_cut = folder.inventory.longest_caption > min(text["max_tokens"], self.max_tokens)
        sees_padding = text["padding_stored"] or not self.masked
        if text["max_tokens"] != self.max_tokens and (is_cut or sees_padding):
            faults.append(f"at {text['max_tokens']} tokens")
            fix["max_sequence_length"] = self.max_tokens
        if options["image_template"] and folder.inventory.has_stills:
            faults.append("with --image_template")
            fix["image_template"] = False
        if not faults:
            return
        command = _command(options | fix | {"output_dir": folder.root.absolute()})
        raise UsageError(
            f"{folder.root}: its captions were encoded {' and '.join(faults)}, but {self}. "
            f"{_how_to_fix(folder)}\n{command}"
        )


def _how_to_fix(folder: ExportSource) -> str:
    fix = (
        "This command encodes them again, with no VAE work. Run it from the folder in which the "
        "cache's own command ran, then export again"
    )
    if count := folder.info.merged_folders:
        # A merged folder records the inputs of one job, and a text pass keeps only those.
        return (
            f"It was merged from {count} folders. Unless those were the --shard parts of one job, "
            "do not run the command below, which would keep the rows of only one: export each to "
            f"get its own command, and merge again.\n{fix}:"
        )
    return f"{fix}:"


def _command(options: dict[str, Any]) -> str:
    script = Path(__file__).parents[3] / "encode_text.py"  # only a clone has it
    program = [str(script)] if script.is_file() else ["-m", "latentprep", "encode-text"]
    flags = (
        word
        for name, value in options.items()
        if name not in _PIXEL_OPTIONS and (name, value) != ("layout", "auto")
        for word in _words(f"--{name}", value)
    )
    return command_line([sys.executable, *program, *flags])


def _words(flag: str, value: Any) -> Iterator[str]:
    if value is True:
        yield flag
    elif flag == "--dataset_config":
        for path in value:
            yield from _flag_and_value(flag, path)
    elif isinstance(value, list):
        yield from (flag, *map(str, value))
    elif value is not None and value is not False:
        yield from _flag_and_value(flag, str(value))


def _flag_and_value(flag: str, text: str) -> tuple[str, ...]:
    return (f"{flag}={text}",) if text.startswith("-") else (flag, text)
