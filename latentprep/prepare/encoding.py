"""Work through a backlog on all ranks, with one stage for each encoder."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from latentprep.core.hashing import digest
from latentprep.engine.artifact_writer import ArtifactWriter, Failures, Target
from latentprep.engine.batching import BatchSizes, Member
from latentprep.engine.decoding import decoded_members
from latentprep.engine.rank import Rank
from latentprep.engine.stage import CAPTIONS_PER_BATCH, claim_captions, offer_captions, run_stage
from latentprep.engine.writer_pool import WriterPool
from latentprep.media.clips import Shape
from latentprep.models.encoder import Encoder
from latentprep.models.joined_text import JoinedText
from latentprep.models.model import Model
from latentprep.models.pixels import Vae
from latentprep.plan.keys import Prompt
from latentprep.plan.kinds import TEXT, VAE
from latentprep.prepare.backlog import Backlog, CaptionQueue
from latentprep.prepare.options import Options
from latentprep.store.index import Index
from latentprep.store.scratch import DiskDict
from latentprep.store.staging import Staging

_STAGES = "stages"


@dataclass(frozen=True)
class Stage:
    queue: str  # also its name in the progress display
    encoder: Encoder | None  # None if only MP4s and PNGs are saved
    shapes: Counter[Shape] = field(default_factory=Counter)  # of all its clips; none for captions


@dataclass(frozen=True)
class RankReport:
    failures: Failures
    seconds: dict[str, float]
    bytes_written: int


def lead_encoding(
    rank: Rank, options: Options, model: Model | None, backlog: Backlog, index: Index
) -> list[RankReport]:
    """Offer the backlog and do a share of it. The index then has all that the ranks made."""
    encoders = model.encoders if model else {}
    captions = [
        _CaptionStages(name, encoder, backlog.captions[name], index)
        for name, encoder in encoders.items()
        if name in backlog.captions
    ]
    offers = {stage.queue: one for one in captions for stage in one.stages}
    totals = {queue: len(one.captions) for queue, one in offers.items()}
    stages = [stage for one in captions for stage in one.stages]
    for name, sources in sorted(backlog.sources.items(), key=lambda pair: pair[0] == VAE):
        queue = "clips" if name == VAE else f"clips, {name}"
        stages.append(Stage(queue, encoders.get(name), sources.shapes))
        totals[queue] = sources.shapes.total()
        rank.ranks.offer(queue, sources.in_sampler_order())
    rank.ranks.announce(_STAGES, stages)
    with rank.progress(totals):
        reports = encode_share(rank, options, offers)
    index.collect_staged()
    index.forget(key for one in captions for key in one.part_keys())
    return reports


def encode_share(
    rank: Rank, options: Options, offers: "dict[str, _CaptionStages] | None" = None
) -> list[RankReport]:
    """Run the leader's stages, one network at a time. The leader gets every rank's report."""
    staging, failures = Staging(options.output_dir, rank.ranks.rank), Failures()
    for stage in rank.ranks.receive(_STAGES):
        if isinstance(stage.encoder, JoinedText) and len(stage.encoder.encoders) > 1:
            # It reads the parts that all ranks have written.
            for share in rank.ranks.gather("parts", dict(failures)):
                failures |= share
        if offers and stage.queue in offers:
            offers[stage.queue].offer(rank, stage.queue, failures)
        with WriterPool(options.num_artifact_workers, rank.stopwatch) as writers:
            run = _run_on_pixels if stage.shapes else _run_on_captions
            run(rank, options, stage, ArtifactWriter(staging, writers, failures))
    report = RankReport(failures, dict(rank.stopwatch.seconds), staging.bytes_written)
    return rank.ranks.gather("reports", report)


def _run_on_captions(rank: Rank, options: Options, stage: Stage, writer: ArtifactWriter) -> None:
    def with_parts(member: Member) -> Member:
        prompt, *paths = member.value
        parts = (torch.load(options.output_dir / path, weights_only=True) for path in paths)
        return member._replace(value=(prompt, *parts))

    assert stage.encoder
    members = claim_captions(rank, stage.queue)
    if isinstance(stage.encoder, JoinedText):
        members = map(with_parts, members)
    sizes = BatchSizes(CAPTIONS_PER_BATCH, rank.device)
    run_stage(rank, stage.queue, stage.encoder, members, sizes, writer.write)


def _run_on_pixels(rank: Rank, options: Options, stage: Stage, writer: ArtifactWriter) -> None:
    encoder, tuning = stage.encoder, options.tuning
    if isinstance(encoder, Vae):
        compiles = tuning.compiles(rank.device.type, stage.shapes, rank.ranks.world_size)
        encoder = replace(encoder, compile=compiles)
    sizes = BatchSizes(tuning.batch_size, rank.device)
    capacity = min(map(sizes.of, stage.shapes))
    with decoded_members(rank, stage.queue, writer, capacity=capacity) as members:
        if encoder:
            run_stage(rank, stage.queue, encoder, members, sizes, writer.write)
        for member in members:
            raise AssertionError(f"{member.name} needs an encoder, but there is none.")


class _CaptionStages:
    """On the leader: an encoder's captions.

    Of a family's text encoders, each but the last has a stage of its own, which leaves a part for
    every caption in the rank's folder. The last joins those with its own result.
    """

    def __init__(self, name: str, encoder: Encoder, captions: CaptionQueue, index: Index) -> None:
        self.captions, self._index = captions, index
        self._earlier = encoder.encoders[:-1] if isinstance(encoder, JoinedText) else ()
        queue = "captions" if name == TEXT else f"captions, {name}"
        self.stages = [
            Stage(f"{queue}, encoder {number}" if self._earlier else queue, one)
            for number, one in enumerate((*self._earlier, encoder), 1)
        ]

    def part_keys(self) -> Iterator[str]:
        for encoder in self._earlier:
            yield from (_part_key(encoder, prompt) for _, (prompt, _) in self.captions.pairs())

    def offer(self, rank: Rank, queue: str, failures: Failures) -> None:
        *earlier, last = self.stages
        if queue == last.queue:
            members = self._last_members(failures)
        else:
            members = self._parts(next(s.encoder for s in earlier if s.queue == queue))
        if earlier:  # settled now, since the thread that offers must not use the index
            settled: DiskDict[int, Member] = DiskDict()
            settled.update(enumerate(members))
            rank.ranks.add(queue, len(self.captions) - len(settled))
            members = (member for _, member in settled.pairs())
        offer_captions(rank, queue, members)

    def _parts(self, encoder: Encoder | None) -> Iterator[Member]:
        assert encoder
        for _, (prompt, _) in self.captions.pairs():
            if (key := _part_key(encoder, prompt)) not in self._index:
                yield Member.of_caption(prompt, Target({key: None}))

    def _last_members(self, failures: Failures) -> Iterator[Member]:
        if self._earlier:
            self._index.collect_staged()
        is_joined = isinstance(self.stages[-1].encoder, JoinedText)
        for _, (prompt, kinds) in self.captions.pairs():
            part_keys = [_part_key(encoder, prompt) for encoder in self._earlier]
            paths = [record.path for key in part_keys if (record := self._index.find(key))]
            if len(paths) == len(part_keys):
                member = Member.of_caption(prompt, Target(kinds))
                yield member._replace(value=(prompt, *paths)) if is_joined else member
            for key in filter(failures.__contains__, part_keys):  # a failed part fails its caption
                failures.update(dict.fromkeys(kinds, failures[key]))


def _part_key(encoder: Encoder, prompt: Prompt) -> str:
    return digest("part", encoder.identity, prompt)
