"""What rank 0 does to the output folder: consult it, ready it, and merge into it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from latentprep.data.datasets import VideoDataset
from latentprep.errors import Rejected, RunError
from latentprep.media.info import Source
from latentprep.models.family import Model
from latentprep.plan.sample import Outputs
from latentprep.run.guard import ShrinkGuard
from latentprep.run.options import Options
from latentprep.run.plan import Plan
from latentprep.run.recall import Recall
from latentprep.run.summary import Outcome
from latentprep.store.folder import OutputFolder
from latentprep.store.rows import Entry, Row, empty_caption_path, name_samples


class Coordinator:
    """Call the public methods in the order in which they stand. The first three write nothing."""

    def __init__(
        self, options: Options, dataset: VideoDataset, model: Model | None, folder: OutputFolder
    ) -> None:
        self._options, self._dataset, self._model, self._folder = options, dataset, model, folder
        self._catalog = dataset._catalog
        self._recall = Recall(folder.memo, trust=not options.regenerate_cache)
        self._guard = ShrinkGuard(options, self._catalog.listing, folder.rows())

    def paths_to_probe(self) -> list[Path]:
        for path in self._catalog.unprobed_paths():
            if (known := self._recall.probe_of(path)) is not None:
                self._catalog.probes[path] = known
        return self._catalog.unprobed_paths()

    def plan(self, probes: Iterable[Mapping[Path, Source | Rejected]]) -> Plan:
        for path, result in (pair for share in probes for pair in share.items()):
            self._catalog.probes[path] = result
            self._recall.remember_probe(path, result)
        outputs = Outputs(
            vae=self._model.vae_identity if self._model else None,
            text_encoder=self._model.text_identity if self._model else None,
            videos=not self._options.no_save_videos,
            first_frames=self._options.save_image_latents,
        )
        plan = Plan(self._dataset, outputs)
        for position, group in list(plan.accepted.items()):
            if failure := self._recall.failure_of([sample for sample, _ in group]):
                plan.reject(position, failure)
        return plan

    def missing_keys(self, plan: Plan) -> set[str]:
        redo, index = self._options.regenerate_cache, self._folder.index
        return {key for key in plan.files_by_key() if redo or not index.find(key)}

    def make_ready(self, plan: Plan, missing: set[str]) -> None:
        self._folder.memo.save()
        self._guard.check(plan)
        if self._options.regenerate_cache:
            self._folder.index.forget(missing)
        self._folder.withdraw_broken_rows()

    def merge(self, plan: Plan, missing: set[str], failures: Mapping[str, Rejected]) -> Outcome:
        folder, index = self._folder, self._folder.index
        index.collect_staged()
        self._reject_failed(plan, failures)
        folder.memo.save()
        self._guard.check(plan)

        entries = list(name_samples(plan.samples()))
        keys_by_path = {path: key for e in entries for path, key in e.keys_by_path().items()}
        texts_by_path = {path: text for e in entries for path, text in e.texts_by_path().items()}
        empty_path = None
        if (empty := plan.empty_caption()) and index.find(empty.key):
            empty_path = empty_caption_path(empty.key)
            keys_by_path[empty_path] = empty.key
        index.place(keys_by_path, texts_by_path)
        rows, rejected = [self._row(entry) for entry in entries], plan.rejected_rows()
        folder.publish(rows, rejected, self._info(len(rows), empty_path))
        index.clear_staged()

        unnamed = index.unnamed(keys_by_path.keys() | texts_by_path.keys())
        prunes = self._options.prune and bool(rows)
        if prunes:
            index.prune(unnamed)
            folder.memo.drop_unused()
            folder.memo.save()
        return Outcome(
            rows=rows,
            num_reused=sum(missing.isdisjoint(file.key for file in e.files) for e in entries),
            rejected=rejected,
            num_unnamed_files=len(unnamed),
            pruned=prunes,
        )

    def _reject_failed(self, plan: Plan, failures: Mapping[str, Rejected]) -> None:
        for position, group in list(plan.accepted.items()):
            keys = (file.key for _, files in group for file in files)
            absent = [key for key in keys if not self._folder.index.find(key)]
            if failure := next((failures[key] for key in absent if key in failures), None):
                self._recall.remember_failure([sample for sample, _ in group], failure)
                plan.reject(position, failure)
            elif absent:
                raise RunError(
                    f"{group[0][0].item.source}: its files are not in {self._folder.root}, though "
                    "a rank finished them. Check that all nodes share that folder, then run again."
                )

    def _row(self, entry: Entry) -> Row:
        embeddings = (
            self._folder.index.find(f.key) for f in entry.files if f.kind == "prompt_embed"
        )
        embedding = next(embeddings, None)
        return entry.row(prompt_tokens=embedding.num_tokens if embedding else None)

    def _info(self, num_rows: int, empty_caption: str | None) -> Row:
        absent = dict.fromkeys(("model", "latents", "text"))
        return {
            "num_samples": num_rows,
            "dtype": self._options.dtype if self._model else None,
            **(self._model.describe() if self._model else absent),
            "empty_prompt_embed": empty_caption,
            "options": self._options.recorded(),
        }
