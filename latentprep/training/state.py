"""A saved position, with all that must be the same for it to mean the same."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from latentprep.errors import UsageError
from latentprep.hashing import digest
from latentprep.training.checks import whole
from latentprep.training.corpus import Corpus
from latentprep.training.jobs import Jobs, Position
from latentprep.training.sampling import Sampling

# Raise this when the same state would lead to other batches.
_SCHEDULE_VERSION = 1
_SPLIT = ("world_size", "grad_accum_steps")  # of a global batch; it may change between steps
_ADVICE = {
    "schedule_version": "Resume with the release of latentprep that saved it",
    "data": "Resume with the same rows, weights and dataset",
    "global_batch": "Keep batch_size x grad_accum_steps x world_size as it was",
}


def identify(corpus: Corpus, sampling: Sampling, jobs: Jobs) -> dict[str, Any]:
    """Return flat JSON scalars, equal on all ranks, as torch.distributed.checkpoint needs."""
    settings = {key: value for key, value in asdict(sampling).items() if "batch_size" not in key}
    sizes = jobs.schedule.global_batch_sizes
    return {
        "schedule_version": _SCHEDULE_VERSION,
        **corpus.identity,
        **settings,
        "global_batch": str(sizes[0]) if len(set(sizes)) == 1 else f"mixed {digest(sizes)[:8]}",
    }


def position_in(state: Mapping[str, Any], identity: Mapping[str, Any], jobs: Jobs) -> Position:
    for key in (*identity, *Position._fields):
        if key not in state:
            raise UsageError(f"The state has no {key!r}. Pass what state_dict() returned.")
        if key in identity and key not in _SPLIT and state[key] != identity[key]:
            raise UsageError(
                f"The state was saved with {key}={state[key]!r}, and this loader has "
                f"{identity[key]!r}. {_ADVICE.get(key, 'Resume with the saved value')}, or start "
                "a new sequence without the state."
            )
    position = Position(
        *(whole(f"The state's {key}", state[key], low) for key, low in Position()._asdict().items())
    )
    if position.micro_batch and any(state[key] != identity[key] for key in _SPLIT):
        saved = " and ".join(f"{key}={state[key]}" for key in _SPLIT)
        raise UsageError(
            f"The state was saved in the middle of a step, so it needs {saved}. To change those, "
            "save after a step's last micro-batch."
        )
    num_steps = len(jobs.epoch(position.epoch))
    if position.step >= num_steps or position.micro_batch >= identity["grad_accum_steps"]:
        raise UsageError(f"The state's {position} does not exist. Pass what state_dict() returned.")
    return position
