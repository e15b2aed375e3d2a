"""Load a tokenizer so that it gives the ids of its own file, under any version of transformers.

transformers 5 rebuilds a T5 tokenizer with the unknown token at 2 and no byte fallback. In UMT5's
vocabulary, 2 is `<s>`.
"""

import json
import logging
import string
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from latentprep.core.errors import RunError, UsageError
from latentprep.core.hashing import digest
from latentprep.models.checkpoint import Memo, Part, tokenizer_files
from latentprep.models.cleaning import clean
from latentprep.models.family import TextRecipe
from latentprep.models.weights import quiet

logger = logging.getLogger(__name__)

_FILE, _SETTINGS, _CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_REBUILT_MODEL = {"unk_id": 2, "byte_fallback": False}
# No cleaning turns these into other characters, and they spell no special token.
_PLAIN = set(string.ascii_letters + string.digits + string.punctuation) - set("&<")


@dataclass(frozen=True)
class Tokenizer:
    part: Part
    recipe: TextRecipe
    # The plain characters in its vocabulary. None, unless transformers 5 would alter it.
    safe_characters: frozenset[str] | None = None

    @classmethod
    def open(cls, part: Part, recipe: TextRecipe, memo: Memo) -> "Tokenizer":
        if recipe.chat:  # only here, since the file would otherwise change keys
            part = part.checkpoint.part(part.subfolder, _with_chat_template, memo)
            if _CHAT_TEMPLATE not in part.hashes and "chat_template" not in _settings(part):
                raise UsageError(
                    f"{part.checkpoint.folder / part.subfolder}: its tokenizer has no chat "
                    f"template. Put the {_CHAT_TEMPLATE} of the model's own release there."
                )
        if not recipe.is_t5 or _FILE not in part.hashes:
            return cls(part, recipe)
        key = digest("safe characters", part.identity)
        if key not in memo:  # remembered, so that a finished folder needs no download
            memo[key] = _safe_characters(part)
        if memo[key] is None:
            return cls(part, recipe)
        spaces = " \n\t" if recipe.cleaning else " "  # cleaning turns the others into this
        return cls(part, recipe, frozenset(memo[key] + spaces))

    @classmethod
    def for_t5_ids(cls, part: Part, memo: Memo) -> "Tokenizer":
        return cls.open(part, TextRecipe(network="T5EncoderModel", padding="skipped"), memo)

    def pads_left(self) -> bool:
        """As the class that the checkpoint names does, which may not be the one that we load."""
        settings = _settings(self.part)
        is_llama = settings.get("tokenizer_class", "").startswith("Llama")
        return bool(settings.get("padding_side", "left" if is_llama else "right") == "left")

    def load(self) -> Any:
        import transformers

        folder = self.part.fetch()
        name = self.recipe.tokenizer if self.safe_characters is None else "PreTrainedTokenizerFast"
        try:
            with quiet():
                loaded = getattr(transformers, name).from_pretrained(
                    folder, trust_remote_code=False
                )
        except Exception as error:  # each file format has its own
            raise RunError(f"{folder}: its tokenizer cannot be loaded ({error}).") from error
        if self.recipe.is_t5 and loaded.unk_token_id != 2 and 2 in loaded("\U000f0000").input_ids:
            logger.warning(
                "%s: turns characters outside its vocabulary into %s. Put the %s of the model's "
                "own release there.",
                *(folder, loaded.convert_ids_to_tokens(2), _FILE),
            )
        return loaded

    def was_misread(self, caption: str, memo: Memo) -> bool:
        """Whether the class that the checkpoint names gives other ids, under transformers 5."""
        if self.safe_characters is None or self.safe_characters.issuperset(caption):
            return False
        key = digest("was misread", self.part.identity, self.recipe.cleaning, caption)
        if key not in memo:  # it takes as long as all the rest of planning a sample
            own, rebuilt = _own_and_rebuilt(self.part)
            text = clean(caption, self.recipe.cleaning)
            memo[key] = own.encode(text).ids != rebuilt.encode(text).ids
        return bool(memo[key])


def _with_chat_template(names: Iterable[str]) -> list[str]:
    names = list(names)
    return tokenizer_files(names) + [_CHAT_TEMPLATE] * (_CHAT_TEMPLATE in names)


def _settings(part: Part) -> dict[str, Any]:
    return part.checkpoint.read_json_if_present(Path(part.subfolder, _SETTINGS).as_posix())


def _read(part: Part) -> dict[str, Any]:
    return part.checkpoint.read_json(Path(part.subfolder, _FILE).as_posix())


def _safe_characters(part: Part) -> str | None:
    model = _read(part).get("model", {})
    if model.get("type", "Unigram") != "Unigram" or all(
        model.get(name, value) == value for name, value in _REBUILT_MODEL.items()
    ):
        return None
    return "".join(piece for piece, _ in model["vocab"] if piece in _PLAIN)


@lru_cache(maxsize=1)
def _own_and_rebuilt(part: Part) -> tuple[Any, Any]:
    """The second is made here, since a key must not depend on the installed transformers."""
    import tokenizers
    from tokenizers.pre_tokenizers import Metaspace, Sequence, WhitespaceSplit

    described = _read(part)
    described.update(truncation=None, padding=None)
    own = tokenizers.Tokenizer.from_str(json.dumps(described))
    described["model"] |= _REBUILT_MODEL
    rebuilt = tokenizers.Tokenizer.from_str(json.dumps(described))
    rebuilt.pre_tokenizer = Sequence([WhitespaceSplit(), Metaspace()])
    return own, rebuilt
