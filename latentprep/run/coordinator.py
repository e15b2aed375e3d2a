"""What rank 0 does to the output folder: consult it, ready it, and merge into it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from latentprep.data.datasets import VideoDataset
from latentprep.errors import Rejected, RunError, UsageError
from latentprep.media.info import Source
from latentprep.models.model import Model
from latentprep.plan.sample import TEXT_KINDS, File, Outputs
from latentprep.run.guard import ShrinkGuard
from latentprep.run.options import Options
from latentprep.run.plan import Plan
from latentprep.run.recall import Recall
from latentprep.run.summary import Outcome
from latentprep.run.text_plan import plan_text
from latentprep.store.folder import OutputFolder
from latentprep.store.rows import Entry, Row, WayTo, empty_caption_path, name_drafts


class Coordinator:
    """Call the public methods in the order in which they stand. The first three write nothing."""

    def __init__(
        self, options: Options, dataset: VideoDataset, model: Model | None, folder: OutputFolder
    ) -> None:
        self._options, self._dataset, self._model, self._folder = options, dataset, model, folder
        self._catalog = dataset._catalog
        self._recall = Recall(folder.memo, trust=not options.regenerate_cache)
        self._guard = ShrinkGuard(options, self._catalog.listing, folder.rows())
        self._old_info = folder.info()
        if model and options.text_only and self._old_info.get("latents"):
            family = self._old_info["model"]["family"]
            if family != model.family.name:
                raise UsageError(
                    f"{folder.root}: holds latents of {family}, and {model.model_id} is "
                    f"{model.family.name}. Give the --model_id that they were made with."
                )

    def paths_to_probe(self) -> list[Path]:
        if self._options.text_only:
            return []
        for path in self._catalog.unprobed_paths():
            if (known := self._recall.probe_of(path)) is not None:
                self._catalog.probes[path] = known
        return self._catalog.unprobed_paths()

    def plan(self, probes: Iterable[Mapping[Path, Source | Rejected]]) -> Plan:
        for path, result in (pair for share in probes for pair in share.items()):
            self._catalog.probes[path] = result
            self._recall.remember_probe(path, result)
        if self._options.text_only:
            return plan_text(self._dataset, self._outputs(), self._folder, self._recall)
        plan = Plan.of_samples(self._dataset, self._outputs(), WayTo(self._folder.root))
        for position, samples in list(plan.samples.items()):
            if failure := self._recall.failure_of(samples):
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

    def merge(
        self, plan: Plan, missing: set[str], failures: Mapping[str, Rejected], scraps: set[str]
    ) -> Outcome:
        """`scraps` are the keys of intermediate files, which are no longer needed."""
        folder, index = self._folder, self._folder.index
        index.collect_staged()
        if scraps:
            index.forget(scraps)
        self._reject_failed(plan, failures)
        folder.memo.save()
        self._guard.check(plan)

        entries = list(name_drafts(plan.drafts()))
        keys_by_path = {path: key for e in entries for path, key in e.keys_by_path().items()}
        texts_by_path = {path: text for e in entries for path, text in e.texts_by_path().items()}
        empty = [file for file in plan.empty_caption_files() if index.find(file.key)]
        keys_by_path |= {empty_caption_path(file): file.key for file in empty}
        index.place(keys_by_path, texts_by_path)
        rows, rejected = [self._row(entry) for entry in entries], plan.rejected_rows()
        folder.publish(rows, rejected, self._info(len(rows), empty))
        folder.memo.save()
        index.clear_staged()

        awaited = {file.key for file in plan.spare_files}
        unnamed = index.unnamed(keys_by_path.keys() | texts_by_path.keys())
        unnamed = [record for record in unnamed if record.key not in awaited]
        prunes = self._options.prune and bool(rows)
        if prunes:
            index.prune(unnamed)
        if prunes and not self._options.text_only:  # which has not looked at the VAE's entries
            folder.memo.drop_unused()
            folder.memo.save()
        return Outcome(
            rows=rows,
            num_reused=sum(missing.isdisjoint(file.key for file in e.draft.files) for e in entries),
            rejected=rejected,
            num_unnamed_files=len(unnamed),
            pruned=prunes,
        )

    def _reject_failed(self, plan: Plan, failures: Mapping[str, Rejected]) -> None:
        for position, group in list(plan.accepted.items()):
            keys = (file.key for draft in group for file in draft.files)
            absent = [key for key in keys if not self._folder.index.find(key)]
            if failure := next((failures[key] for key in absent if key in failures), None):
                if position in plan.samples:
                    self._recall.remember_failure(plan.samples[position], failure)
                plan.reject(position, failure)
            elif absent:
                raise RunError(
                    f"{group[0].item.source}: its files are not in {self._folder.root}, though "
                    "a rank finished them. Check that all nodes share that folder, then run again."
                )

    def _row(self, entry: Entry) -> Row:
        draft, find = entry.draft, self._folder.index.find
        records = {file.kind: find(file.key) for file in draft.files if not file.variant}
        embedding, is_still = (
            records.get("prompt_embed"),
            (draft.origin or {}).get("kind") == "still",
        )
        seen = records.get("video_latent") or records.get("image" if is_still else "video")
        return entry.row(
            embedding.num_tokens if embedding else None, seen.statistics if seen else None
        )

    def _outputs(self) -> Outputs:
        model, options = self._model, self._options
        outputs = Outputs(
            videos=not options.no_save_videos, first_frames=options.save_image_latents
        )
        if model is None:
            return outputs
        return replace(
            outputs,
            vae=model.vae.identity if model.vae else None,
            text_encoder=model.text_identity,
            image_encoder=model.image_encoder.identity if model.image_encoder else None,
            text_extras=model.has_text_extras,
            image_template=options.model.image_template,
            grey_clip=model.family.first_frame == "grey clip",
        )

    def _info(self, num_rows: int, empty_caption: list[File]) -> Row:
        absent = dict.fromkeys(("model", "text", "latents"))
        info = {
            "num_samples": num_rows,
            **(self._model.describe(self._folder.memo) if self._model else absent),
            **dict.fromkeys(f"empty_{kind}" for kind in TEXT_KINDS),
            **{f"empty_{file.kind}": empty_caption_path(file) for file in empty_caption},
            "options": self._options.recorded(),
        }
        if self._options.text_only and self._old_info.get("latents"):
            # The latents are still those of the last full run.
            info["text_options"] = info["options"]
            info |= {name: self._old_info[name] for name in ("model", "latents", "options")}
        return info
