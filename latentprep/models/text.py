"""One text encoder, used as its recipe says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from latentprep.core.hashing import digest
from latentprep.models.checkpoint import Memo
from latentprep.models.cleaning import clean
from latentprep.models.devices import CPU, is_out_of_memory, release_memory, turn_on_this_node
from latentprep.models.encoder import Tensors
from latentprep.models.family import Template, TextRecipe
from latentprep.models.fp8 import hold_in_fp8
from latentprep.models.request import DtypeName
from latentprep.models.tokenizer import Tokenizer
from latentprep.models.weights import Weights
from latentprep.plan.keys import Prompt
from latentprep.plan.kinds import Description


@dataclass(frozen=True, kw_only=True)
class TextEncoder:
    """Gives a prompt's `sequence` [S, D] and `pooled` [D] where the recipe takes them, and
    `num_tokens`, the count before truncation.
    """

    recipe: TextRecipe
    max_tokens: int
    width: int
    tokenizer: Tokenizer
    weights: Weights
    dtype: DtypeName
    fp8: bool
    title = "text encoder"

    @property
    def identity(self) -> str:
        """Changes whenever the same caption would give another result."""
        settings = self.recipe.for_key(), self.max_tokens, self.dtype, self.fp8
        return digest(self.tokenizer.part.identity, self.weights.identity, *settings)

    def describe(self) -> Description:
        return {"max_tokens": self.max_tokens, "width": self.width}

    def corrections(self, caption: str, memo: Memo) -> list[str]:
        """Name what an earlier release got wrong for this caption. Its key must hold these."""
        return ["own token ids"] if self.tokenizer.was_misread(caption, memo) else []

    @property
    def _stops_early(self) -> bool:
        return self.recipe.layer not in (None, -1) and not self.recipe.pooled

    def count_stored_rows(self, prompts: Sequence[Prompt]) -> list[int]:
        """Return each sequence's length, without loading the network."""
        if self.recipe.padding == "stored":
            return [self.max_tokens] * len(prompts)
        tokenize = self.load_tokenizer()
        return [min(tokenize(prompt)[1], self.max_tokens) for prompt in prompts]

    def load_tokenizer(self) -> Callable[[Prompt], tuple[list[int], int]]:
        """Return what gives a prompt's ids, as the network gets them, and its `num_tokens`."""
        return partial(self._tokenize, self.tokenizer.load())

    def load(
        self, device: torch.device, dtype: torch.dtype
    ) -> Callable[[Sequence[Prompt]], list[Tensors]]:
        return partial(self._encode, self.tokenizer.load(), self._network(device, dtype), device)

    def _network(self, device: torch.device, dtype: torch.dtype) -> Any:
        """All of a node's ranks load at once, and its memory may not hold a copy for each."""
        if device.type == "cpu":
            return self._trimmed(dtype, device)
        if not self.fp8:
            try:
                return self._trimmed(dtype, device)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()  # it may fit without its unused parts
        with turn_on_this_node():
            return self._trimmed(dtype, CPU).to(device)

    def _trimmed(self, dtype: torch.dtype, device: torch.device) -> Any:
        import transformers

        network = self.weights.load(getattr(transformers, self.recipe.network), dtype, device)
        # A vision-language model's vision tower and vocabulary head go unused.
        network = getattr(getattr(network, "model", None), "language_model", network)
        network.config.use_cache = False
        if self.recipe.layer and self._stops_early:
            _cut_after(network, self.recipe.layer)
        if self.fp8:
            hold_in_fp8(network)
        return network

    @torch.inference_mode()
    def _encode(
        self, tokenizer: Any, network: Any, device: torch.device, prompts: Sequence[Prompt]
    ) -> list[Tensors]:
        recipe = self.recipe
        rows, counts = zip(*(self._tokenize(tokenizer, prompt) for prompt in prompts), strict=True)
        length = max(map(len, rows)) if recipe.padding == "skipped" else self.max_tokens
        ids_BS = torch.full((len(rows), length), tokenizer.pad_token_id or 0)
        mask_BS = torch.zeros_like(ids_BS)
        for number, ids in enumerate(rows):
            ids_BS[number, : len(ids)], mask_BS[number, : len(ids)] = torch.tensor(ids), 1

        is_last = recipe.layer in (None, -1) or self._stops_early
        outputs = network(
            input_ids=ids_BS.to(device),
            attention_mask=mask_BS.to(device) if recipe.masked else None,
            output_hidden_states=not is_last,
        )
        results: list[Tensors] = [{"num_tokens": torch.tensor(count)} for count in counts]
        if recipe.layer is not None:
            hidden_BSD = (
                outputs.last_hidden_state if is_last else outputs.hidden_states[recipe.layer]
            )
            for result, hidden_SD, ids, prompt in zip(
                results, hidden_BSD.cpu(), rows, prompts, strict=True
            ):
                end = None if recipe.padding == "stored" else len(ids)
                result["sequence"] = hidden_SD[self._template(prompt).dropped_tokens : end]
        if recipe.pooled:
            for result, pooled_D in zip(
                results, getattr(outputs, recipe.pooled).cpu(), strict=True
            ):
                result["pooled"] = pooled_D
        return results

    def _template(self, prompt: Prompt) -> Template:
        template = self.recipe.image_template if prompt[1] else None
        return template or self.recipe.template or Template(text="{}", dropped_tokens=0)

    def _tokenize(self, tokenizer: Any, prompt: Prompt) -> tuple[list[int], int]:
        """Return the ids, and how many tokens the output would have without truncation."""
        template = self._template(prompt)
        text = template.text.format(clean(prompt[0], self.recipe.cleaning))
        ids = tokenizer(text, verbose=False).input_ids
        count = len(ids) - template.dropped_tokens
        if count > self.max_tokens:
            limit = self.max_tokens + template.dropped_tokens
            ids = tokenizer(text, truncation=True, max_length=limit).input_ids
        return ids, count


def _cut_after(network: Any, layer: int) -> None:
    """Make `hidden_states[layer]` the network's last state. It is taken before the final norm."""
    body = getattr(network, "text_model", network)  # CLIP's, before transformers 5
    del getattr(body, "encoder", body).layers[layer + 1 :]
    final_norm = "final_layer_norm" if hasattr(body, "final_layer_norm") else "norm"
    setattr(body, final_norm, torch.nn.Identity())
