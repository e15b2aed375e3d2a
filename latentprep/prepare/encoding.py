"""Work through a backlog on all ranks, with one stage for each encoder."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from latentprep.engine.artifact_writer import ArtifactWriter, Failures, Target
from latentprep.engine.batching import BatchSizes, Member
from latentprep.engine.decoding import decoded_members
from latentprep.engine.rank import Rank
from latentprep.engine.stage import CAPTIONS_PER_BATCH, claim_captions, offer_captions, run_stage
from latentprep.engine.writer_pool import WriterPool
from latentprep.media.clips import Shape
from latentprep.models.encoder import Encoder
from latentprep.models.model import Model
from latentprep.models.pixels import Vae
from latentprep.plan.kinds import TEXT, VAE
from latentprep.prepare.backlog import Backlog
from latentprep.prepare.options import Options
from latentprep.prepare.text_parts import captions_to_join, part_key, parts_to_make
from latentprep.store.index import Index
from latentprep.store.scratch import DiskDict
from latentprep.store.staging import Staging

_STAGES = "stages"


@dataclass(frozen=True)
class Stage:
    queue: str  # also its name in the progress display
    encoder: Encoder | None  # None if only MP4s and PNGs are saved
    size: int  # how many captions or clips it has
    shapes: Counter[Shape] = field(default_factory=Counter)  # of its clips
    joins: bool = False  # its members name the parts that earlier stages made


@dataclass(frozen=True)
class RankReport:
    failures: Failures
    seconds: dict[str, float]
    bytes_written: int


def lead_encoding(
    rank: Rank, options: Options, model: Model | None, backlog: Backlog, index: Index
) -> list[RankReport]:
    """Offer the backlog and do a share of it. The index then has all that the ranks made."""
    encoders, failures = model.encoders if model else {}, Failures()
    earlier = model.text.encoders[:-1] if model and TEXT in backlog.captions else ()
    stages: list[Stage] = []
    captions: dict[str, Iterator[Member]] = {}  # by queue; each is read when its stage begins

    def add_caption_stage(stage: Stage, members: Iterator[Member]) -> None:
        stages.append(stage)
        captions[stage.queue] = members

    for name, waiting in backlog.captions.items():
        if name != TEXT:
            members = (
                Member.of_caption(text, Target(kinds)) for _, (text, kinds) in waiting.pairs()
            )
            add_caption_stage(Stage(f"captions, {name}", encoders[name], len(waiting)), members)
            continue
        for number, encoder in enumerate(earlier, 1):
            stage = Stage(f"captions, encoder {number}", encoder, len(waiting))
            add_caption_stage(stage, parts_to_make(waiting, encoder, index))
        queue = f"captions, encoder {len(earlier) + 1}" if earlier else "captions"
        stage = Stage(queue, encoders[name], len(waiting), joins=True)
        add_caption_stage(stage, captions_to_join(waiting, earlier, index, failures))
    for name, sources in sorted(backlog.sources.items(), key=lambda pair: pair[0] == VAE):
        queue = "clips" if name == VAE else f"clips, {name}"
        stages.append(Stage(queue, encoders.get(name), sources.shapes.total(), sources.shapes))
        rank.offer(queue, sources.in_sampler_order(), len(sources))

    rank.ranks.announce(_STAGES, (stages, bool(earlier)))
    with rank.progress({stage.queue: stage.size for stage in stages}):
        reports = _run_stages(rank, options, captions, failures)
    index.collect_staged()
    for encoder in earlier:
        index.forget(part_key(encoder, text) for _, (text, _) in backlog.captions[TEXT].pairs())
    return reports


def encode_share(rank: Rank, options: Options) -> None:
    """What the other ranks do meanwhile."""
    _run_stages(rank, options, {}, Failures())


def _run_stages(
    rank: Rank, options: Options, captions: dict[str, Iterator[Member]], failures: Failures
) -> list[RankReport]:
    """One network is loaded at a time. The leader gets every rank's report."""
    staging = Staging(options.output_dir, rank.ranks.rank)
    stages, has_parts = rank.ranks.receive(_STAGES)
    num_writers = options.num_artifact_workers or rank.cores.writers
    for stage in stages:
        if stage.joins and has_parts:  # which all ranks must have written
            for share in rank.ranks.gather("parts", dict(failures)):
                failures |= share
        if members := captions.get(stage.queue):
            offer_captions(
                rank, stage.queue, _settled(rank, stage, members) if has_parts else members
            )
        with WriterPool(num_writers, rank.stopwatch) as writers:
            run = _run_on_pixels if stage.shapes else _run_on_captions
            run(rank, options, stage, ArtifactWriter(staging, writers, failures))
    report = RankReport(failures, dict(rank.stopwatch.seconds), staging.bytes_written)
    return rank.ranks.gather("reports", report)


def _settled(rank: Rank, stage: Stage, members: Iterator[Member]) -> Iterator[Member]:
    """Read them all now, since they come from the index, which no other thread may use."""
    held: DiskDict[int, Member] = DiskDict()
    held.update(enumerate(members))
    rank.ranks.add(stage.queue, stage.size - len(held))  # these count as done
    return (member for _, member in held.pairs())


def _run_on_captions(rank: Rank, options: Options, stage: Stage, writer: ArtifactWriter) -> None:
    def with_parts(member: Member) -> Member:
        prompt, *paths = member.value
        parts = (torch.load(options.output_dir / path, weights_only=True) for path in paths)
        return member._replace(value=(prompt, *parts))

    assert stage.encoder
    members = claim_captions(rank, stage.queue)
    if stage.joins:
        members = map(with_parts, members)
    sizes = BatchSizes(CAPTIONS_PER_BATCH, rank.device, may_grow=True)
    run_stage(rank, stage.queue, stage.encoder, members, sizes, writer.write)


def _run_on_pixels(rank: Rank, options: Options, stage: Stage, writer: ArtifactWriter) -> None:
    encoder, tuning = stage.encoder, options.tuning
    if isinstance(encoder, Vae):
        encoder = tuning.for_workload(
            encoder, rank.device.type, stage.shapes, rank.ranks.world_size
        )
    sizes = BatchSizes(tuning.batch_size, rank.device)
    capacity = min(map(sizes.of, stage.shapes))
    with decoded_members(rank, stage.queue, writer, capacity=capacity) as members:
        if encoder:
            run_stage(rank, stage.queue, encoder, members, sizes, writer.write)
        for member in members:
            raise AssertionError(f"{member.name} needs an encoder, but there is none.")
