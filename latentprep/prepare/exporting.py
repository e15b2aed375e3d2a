"""--export: make the job that a trainer needs, refuse early what it cannot use, and export."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentprep.models.resolve import Resolver
from latentprep.plan.geometry import Geometry
from latentprep.prepare.options import Options
from latentprep.sources.item import Item, Listing
from latentprep.sources.item_list import ItemList
from latentprep.tools.export.job import export
from latentprep.tools.export.mirror import Place, check_place
from latentprep.tools.export.needs import Encoders, Job, Needs
from latentprep.tools.export.options import ExportOptions
from latentprep.tools.export.registry import load_format


class Exporting:
    """The job calls `fit`, `check` and `finish`, in that order. Without --export they are idle."""

    def __init__(self, options: Options) -> None:
        self._job_options, self._needs = options, Needs()
        self._places: Sequence[Place] = ()
        self._options = None
        if options.export:
            folder, to = options.output_dir, options.export_to
            self._options = ExportOptions(folder=folder, format=options.export, to=to)

    def fit(self, listing: Listing, resolver: Resolver) -> tuple[Options, Listing, Resolver]:
        options = self._job_options
        if not self._options:
            return options, listing, resolver
        family = resolver.family
        job = Job(
            model_id=resolver.model_id,
            family=family,
            listing=listing,
            flags=dict(options.planning) | dict.fromkeys(options.kind_flags, True),
            options=self._options,
        )
        needs = self._needs = load_format(self._options.format).needs(job)
        changes: dict[str, Any] = dict(needs.model)
        if needs.recipe:
            changes |= needs.recipe.changes_to(options.model, family)
        if changes:
            options = replace(options, model=replace(options.model, **changes))
            resolver = Resolver(options.model)
        if needs.settings or needs.training:
            items = ItemList(_fitted(item, needs, family.geometry) for item in listing.items)
            listing = replace(listing, items=items)
        return options, listing, resolver

    def check(self, encoders: Encoders) -> None:
        if not (options := self._options):
            return
        if self._needs.check:
            self._needs.check(encoders)
        if self._needs.places:
            self._places = self._needs.places(encoders)
        elif options.to:
            self._places = [Place(options.to, options.format, self._needs.reserved)]
        for place in self._places:
            check_place(options.folder, place)

    def finish(self) -> int:
        """Return the exit status."""
        if not self._options or self._job_options.dry_run:
            return 0
        return export(self._options, self._places)


def _fitted(item: Item, needs: Needs, geometry: Geometry) -> Item:
    if needs.training:
        item = replace(item, training=(*item.training, *needs.training(item)))
    if not needs.settings:
        return item
    if item.config is None:
        return replace(item, config=(*geometry.without_config, *needs.settings))
    return replace(item, config=(*needs.settings, *item.config))
