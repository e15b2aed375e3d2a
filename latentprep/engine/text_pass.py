"""The text pass of a job with an output folder.

A family's encoders run one after the other. Each but the last leaves a part for every caption in
the rank's folder, and the last joins those with its own result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from latentprep.core.errors import Rejected
from latentprep.core.hashing import digest
from latentprep.engine.rank import Rank
from latentprep.engine.writer_pool import WriterPool, tensor_bytes
from latentprep.models.model import Model
from latentprep.models.text import Prompt, TextEncoder
from latentprep.store.index import Index
from latentprep.store.scratch import DiskDict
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

    def __init__(self, model: Model, missing: DiskDict[str, TextJob], index: Index) -> None:
        self._earlier, self._missing, self._index = model.text_encoders[:-1], missing, index

    def __len__(self) -> int:
        return len(self._missing)

    def part_keys(self) -> Iterator[str]:
        for encoder in self._earlier:
            yield from (_part_key(encoder, job.prompt) for _, job in self._missing.pairs())

    def jobs(self, stage: int, failures: dict[str, Rejected]) -> DiskDict[str, TextJob]:
        """The index must know the parts of the stages before. A failed part fails its caption."""
        if not self._earlier:
            return self._missing
        jobs: DiskDict[str, TextJob] = DiskDict()
        for name, job in self._missing.pairs():
            part_keys = [_part_key(encoder, job.prompt) for encoder in self._earlier]
            if stage < len(part_keys):
                if part_keys[stage] not in self._index:
                    jobs[name] = TextJob(job.prompt, {_PART: part_keys[stage]})
                continue
            records = [record for key in part_keys if (record := self._index.find(key))]
            if len(records) == len(part_keys):
                jobs[name] = replace(job, parts=tuple(record.path for record in records))
            for key in filter(failures.__contains__, part_keys):
                failures.update(dict.fromkeys(job.keys.values(), failures[key]))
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
