"""What rank 0 does alone: plan the samples, hand out the missing work, and merge."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from latentprep.data.datasets import VideoDataset
from latentprep.data.sampler import BucketSampler
from latentprep.errors import Reason, Rejected, RunError
from latentprep.media.info import Source
from latentprep.models.family import Model
from latentprep.plan.sample import Keys, Outputs, Sample, keys_of
from latentprep.run.options import Options
from latentprep.run.recall import Recall
from latentprep.run.summary import Outcome, describe_rejections
from latentprep.run.tasks import ClipJob, SourceTask, TextTask
from latentprep.store.folder import OutputFolder
from latentprep.store.rows import Entry, Row, name_samples

_CAPTIONS_PER_BATCH = 16
_MAX_LOST_SHARE = 0.05
# These come from the options, and are no sign that the source has gone.
_CHOSEN_REASONS = {Reason.TOO_SHORT, Reason.WRONG_DECODER, Reason.NON_FINITE}


class Coordinator:
    """Call the public methods once each, in the order in which they stand."""

    def __init__(
        self, options: Options, dataset: VideoDataset, model: Model | None, folder: OutputFolder
    ) -> None:
        self._options, self._dataset, self._model, self._folder = options, dataset, model, folder
        self._catalog = dataset._catalog
        self._recall = Recall(folder.memo, trust=not options.regenerate_cache)
        self._cached_sources = {row["source"] for row in folder.rows()}
        # Each listed item ends up in one of these two, under its position in the list.
        self._samples: dict[int, tuple[Sample, Keys]] = {}
        self._rejected: dict[int, Rejected] = {}
        self._missing_keys: set[str] = set()

    def paths_to_probe(self) -> list[Path]:
        for path in self._catalog.unprobed_paths():
            if (known := self._recall.probe_of(path)) is not None:
                self._catalog.probes[path] = known
        return self._catalog.unprobed_paths()

    def plan(self, probes: Iterable[Mapping[Path, Source | Rejected]]) -> None:
        for path, result in (pair for share in probes for pair in share.items()):
            self._catalog.probes[path] = result
            self._recall.remember_probe(path, result)
        self._folder.memo.save()

        outputs = Outputs(
            vae=self._model.vae_identity if self._model else None,
            text_encoder=self._model.text_identity if self._model else None,
            videos=not self._options.no_save_videos,
            first_frames=self._options.save_image_latents,
            video_fps=self._options.target_fps,
        )
        for position in range(len(self._dataset)):
            try:
                sample = self._catalog.plan(position)
            except Rejected as error:
                self._rejected[position] = error
                continue
            if failure := self._recall.failure_of(sample):
                self._rejected[position] = failure.about(sample.name)
            else:
                self._samples[position] = sample, keys_of(sample, outputs)
        self._refuse_to_lose_rows()

        index = self._folder.index
        wanted = {key for _, keys in self._samples.values() for key in keys.by_field().values()}
        if self._options.regenerate_cache:
            index.forget(wanted)
        self._folder.withdraw_broken_rows()
        self._missing_keys = {key for key in wanted if not index.find(key)}

    def text_tasks(self) -> list[TextTask]:
        captions = {
            keys.prompt_embed: sample.caption
            for sample, keys in self._samples.values()
            if keys.prompt_embed in self._missing_keys and keys.prompt_embed
        }
        pairs = list(captions.items())
        starts = range(0, len(pairs), _CAPTIONS_PER_BATCH)
        return [dict(pairs[start : start + _CAPTIONS_PER_BATCH]) for start in starts]

    def source_tasks(self) -> list[SourceTask]:
        """Return the decoding that is left, in the sampler's order. No key is made twice."""
        unassigned, jobs = set(self._missing_keys), {}
        for position, (sample, keys) in self._samples.items():
            missing = {}
            for field, key in keys.by_field().items():
                if key in unassigned and field != "prompt_embed":
                    missing[field] = key
                    unassigned.remove(key)
            if missing:
                needs_all_frames = "video" in missing or "video_latent" in missing
                clip = sample.clip if needs_all_frames else sample.clip.first_frame()
                jobs[position] = ClipJob(clip, Keys(**missing))
        if not jobs:
            return []

        positions, by_source = list(jobs), defaultdict(list)
        for batch in BucketSampler(self._dataset._subset(positions), shuffle=False):
            for position in (positions[index] for index in batch):
                sample, _ = self._samples[position]
                by_source[sample.source, sample.decoder].append(jobs[position])
        return [SourceTask(*source, tuple(its_jobs)) for source, its_jobs in by_source.items()]

    def merge(self, failures: Mapping[str, Rejected]) -> Outcome:
        folder, index = self._folder, self._folder.index
        index.collect_staged()
        self._reject_failed(failures)
        folder.memo.save()
        self._refuse_to_lose_rows()

        entries = list(name_samples(self._samples.values()))
        keys_by_path = {path: key for e in entries for path, key in e.keys_by_path().items()}
        texts_by_path = {path: text for e in entries for path, text in e.texts_by_path().items()}
        index.place(keys_by_path, texts_by_path)
        rows, rejected = [self._row(entry) for entry in entries], self._rejected_rows()
        folder.publish(rows, rejected, self._info(len(rows)))
        index.clear_staged()

        unnamed = index.unnamed(keys_by_path.keys() | texts_by_path.keys())
        prunes = self._options.prune and bool(rows)
        if prunes:
            index.prune(unnamed)
            folder.memo.drop_unused()
            folder.memo.save()
        return Outcome(
            rows=rows,
            num_reused=sum(
                self._missing_keys.isdisjoint(e.keys_by_path().values()) for e in entries
            ),
            rejected=rejected,
            num_unnamed_files=len(unnamed),
            pruned=prunes,
        )

    def _reject_failed(self, failures: Mapping[str, Rejected]) -> None:
        for position, (sample, keys) in list(self._samples.items()):
            absent = [key for key in keys.by_field().values() if not self._folder.index.find(key)]
            if failure := next((failures[key] for key in absent if key in failures), None):
                self._recall.remember_failure(sample, failure)
                self._rejected[position] = failure.about(sample.name)
                del self._samples[position]
            elif absent:
                raise RunError(
                    f"{sample.name}: its files are not in {self._folder.root}, though a rank "
                    "finished them. Check that all nodes share that folder, then run again."
                )

    def _refuse_to_lose_rows(self) -> None:
        """Keep the old manifest when the new one looks like an accident."""
        if self._options.allow_shrink or not self._cached_sources:
            return
        items = self._catalog.listing.items
        lost = self._cached_sources.intersection(
            items[position].source
            for position, error in self._rejected.items()
            if error.reason not in _CHOSEN_REASONS
        )
        if len(lost) > _MAX_LOST_SHARE * len(self._cached_sources):
            problem = (
                f"{len(lost)} of the {len(self._cached_sources)} sources cached here are still "
                "listed but cannot be read. Is a disk not mounted?"
            )
        elif not self._samples:
            problem = "every input is rejected this time."
        else:
            return
        raise RunError(
            f"{self._folder.root}: {problem} The old manifest is kept, and nothing is pruned. "
            f"To drop those rows, add --allow_shrink.\n{describe_rejections(self._rejected_rows())}"
        )

    def _row(self, entry: Entry) -> Row:
        embedding = self._folder.index.find(entry.keys.prompt_embed or "")
        return entry.row(prompt_tokens=embedding.num_tokens if embedding else None)

    def _rejected_rows(self) -> list[Row]:
        items = self._catalog.listing.items
        return [
            {"source": items[position].source, "reason": error.reason.value, "message": str(error)}
            for position, error in sorted(self._rejected.items())
        ]

    def _info(self, num_rows: int) -> Row:
        sections = (
            self._model.describe() if self._model else dict.fromkeys(("model", "latents", "text"))
        )
        return {
            "num_samples": num_rows,
            "dtype": self._options.dtype if self._model else None,
            **sections,
            "options": self._options.recorded(),
        }
