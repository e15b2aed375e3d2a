"""The closing summary."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from latentprep.run.options import Options
from latentprep.store.folder import MANIFEST_FILE, REJECTED_FILE
from latentprep.store.rows import Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    rows: Sequence[Row]
    num_reused: int
    rejected: Sequence[Row]
    num_unnamed_files: int  # ours, but not in the manifest
    pruned: bool


def summarise(
    outcome: Outcome,
    options: Options,
    *,
    max_tokens: int | None,
    bytes_written: int,
    seconds_by_rank: Sequence[Mapping[str, float]],
    wall_seconds: float,
) -> list[str]:
    num_rows, num_rejected = len(outcome.rows), len(outcome.rejected)
    lines = [
        f"{num_rows} samples in {options.output_dir / MANIFEST_FILE}: "
        f"{num_rows - outcome.num_reused} encoded, {outcome.num_reused} reused, "
        f"{num_rejected} rejected.",
        f"Wrote {tqdm.format_sizeof(bytes_written, 'B') if bytes_written else '0 bytes'} "
        f"in {wall_seconds:.1f} s. {_describe_time(seconds_by_rank)}",
        *_notes(outcome, options, max_tokens),
    ]
    if outcome.rejected:
        lines.append(f"Rejected, all listed in {options.output_dir / REJECTED_FILE}:")
        lines.append(describe_rejections(outcome.rejected))
    return lines


def close_text_job(*, written: int, reused: int, problems: Sequence[str], strict: bool) -> int:
    """Sum up a text pass in another tool's layout, and return its exit status."""
    for problem in problems:
        logger.warning("Left out %s", problem)
    print(f"{written} files written, {reused} reused, {len(problems)} left out.", flush=True)
    return int(written + reused == 0 or (strict and bool(problems)))


def describe_rejections(rejected: Sequence[Row], examples_per_reason: int = 2) -> str:
    messages = defaultdict(list)
    for row in rejected:
        messages[row["reason"]].append(row["message"])
    return "\n".join(
        f"  {reason}: {len(its_messages)}"
        + "".join(f"\n    {message}" for message in its_messages[:examples_per_reason])
        for reason, its_messages in sorted(messages.items())
    )


def _describe_time(seconds_by_rank: Sequence[Mapping[str, float]]) -> str:
    totals: Counter[str] = Counter()
    for seconds in seconds_by_rank:
        totals.update(seconds)
    num_ranks = len(seconds_by_rank)
    means = ((activity, total / num_ranks) for activity, total in totals.most_common())
    parts = ", ".join(f"{activity} {mean:.1f} s" for activity, mean in means)
    return f"Time{f', as the mean of {num_ranks} ranks' if num_ranks > 1 else ''}: {parts}."


def _notes(outcome: Outcome, options: Options, limit: int | None) -> Iterator[str]:
    if not options.uses_model:
        yield "No tensors were written. For those, add --save_latents_and_embeddings."
    if cut := [row for row in outcome.rows if limit and row["prompt_tokens"] > limit]:
        yield f"{len(cut)} captions were truncated to {limit} tokens, as for {cut[0]['source']}."
    if empty := sum(not row["prompt"] for row in outcome.rows):
        yield f"{empty} samples have an empty caption."
    if outcome.pruned:
        yield f"Pruned {outcome.num_unnamed_files} files that the manifest no longer names."
    elif outcome.num_unnamed_files:
        yield f"{outcome.num_unnamed_files} cached files are now unlisted. --prune deletes them."
