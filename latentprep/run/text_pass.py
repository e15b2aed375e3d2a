"""The text pass of a job with an output folder.

A family's encoders run one after the other. Each but the last leaves a part for every caption in
the rank's folder, and the last joins those with its own result.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from latentprep.errors import Rejected
from latentprep.hashing import digest
from latentprep.models.model import Model
from latentprep.models.text import Prompt, TextEncoder
from latentprep.plan.sample import File
from latentprep.run.rank import Rank
from latentprep.run.writers import WriterPool, tensor_bytes
from latentprep.store.index import Index
from latentprep.store.staging import Staging

_PART = "part"


@dataclass(frozen=True, slots=True)
class TextJob:
    prompt: Prompt
    keys: dict[str, str]  # by kind of file
    parts: tuple[str, ...] = ()  # paths in the output folder


def queue_of(stage: int, model: Model) -> str:
    return "captions" if len(model.text_encoders) == 1 else f"captions, encoder {stage + 1}"


class TextWork:
    """On the leader: the captions that lack files, as jobs for each encoder in turn."""

    def __init__(self, model: Model, missing: Iterable[File], index: Index) -> None:
        self._earlier, self._index = model.text_encoders[:-1], index
        self._keys: defaultdict[Prompt, dict[str, str]] = defaultdict(dict)
        for file in missing:
            if file.prompt:
                self._keys[file.prompt][file.kind] = file.key

    def __len__(self) -> int:
        return len(self._keys)

    def part_keys(self) -> set[str]:
        return {_part_key(encoder, prompt) for encoder in self._earlier for prompt in self._keys}

    def jobs(self, stage: int, failures: dict[str, Rejected]) -> list[TextJob]:
        """The index must know the parts of the stages before. A failed part fails its caption."""
        if stage < len(self._earlier):
            keys = ((prompt, _part_key(self._earlier[stage], prompt)) for prompt in self._keys)
            return [
                TextJob(prompt, {_PART: key}) for prompt, key in keys if not self._index.find(key)
            ]
        jobs = []
        for prompt, wanted in self._keys.items():
            part_keys = [_part_key(encoder, prompt) for encoder in self._earlier]
            records = [record for key in part_keys if (record := self._index.find(key))]
            if len(records) == len(part_keys):
                jobs.append(TextJob(prompt, wanted, tuple(record.path for record in records)))
            for key in failures.keys() & part_keys:
                failures.update(dict.fromkeys(wanted.values(), failures[key]))
        return jobs


def encode_text(
    rank: Rank, model: Model, stage: int, root: Path, staging: Staging, writers: WriterPool
) -> dict[str, Rejected]:
    """Do this rank's share for one encoder, and return why any keys were not made."""
    failures = {}
    for job, result in rank.encode_captions(
        queue_of(stage, model), model.text_encoders[stage], TextJob
    ):
        if isinstance(result, Rejected):
            failures.update(dict.fromkeys(job.keys.values(), result))
            continue
        values = {_PART: partial(tensor_bytes, result)}
        if _PART not in job.keys:
            earlier = [torch.load(root / path, weights_only=True) for path in job.parts]
            embedding_SD, extras = model.join_text([*earlier, result])
            values = {
                "prompt_embed": partial(tensor_bytes, embedding_SD),
                "prompt_extras": partial(tensor_bytes, extras),
            }
        for kind, key in job.keys.items():
            save = partial(staging.put, key, ".pt", num_tokens=int(result["num_tokens"]))
            writers.submit(values[kind], save)
    return failures


def _part_key(encoder: TextEncoder, prompt: Prompt) -> str:
    return digest(_PART, encoder.identity, prompt)
