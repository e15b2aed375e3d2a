"""Turn the items of a list into samples."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from latentprep.core.errors import Rejected
from latentprep.core.location import Location
from latentprep.media.info import Source
from latentprep.media.installation import try_probe
from latentprep.media.read import choose_decoder
from latentprep.plan.captions import final_caption, shuffled_captions
from latentprep.plan.checks import check
from latentprep.plan.clip import plan_clips
from latentprep.plan.geometry import Geometry
from latentprep.plan.sample import Sample
from latentprep.plan.settings import Settings, resolve
from latentprep.sources.item import Item, Listing, SettingPairs


@dataclass(kw_only=True)
class Planner:
    listing: Listing
    geometry: Geometry
    flags: SettingPairs
    seed: int | None
    probes: dict[Location, Source | Rejected] = field(default_factory=dict)  # filled on demand

    def probe_all(self) -> None:
        locations = dict.fromkeys(item.location for item in self.listing.items if not item.problem)
        unprobed = [location for location in locations if location not in self.probes]
        with ThreadPoolExecutor(max_workers=8) as pool:
            self.probes.update(zip(unprobed, pool.map(try_probe, unprobed), strict=True))

    def checked_settings(self) -> Iterator[Settings]:
        """Yield the settings of each config in the list, or raise if the model cannot take them."""
        for item in {item.config: item for item in self.listing.items}.values():
            settings = self.settings_of(item)
            check(settings, origin=f"The dataset {item.dataset}" if item.dataset else "")
            yield settings

    def settings_of(self, item: Item) -> Settings:
        return resolve(self.geometry, item.config, self.flags)

    def plan(self, index: int, draw: int = 0) -> list[Sample]:
        """Plan an item, and probe it unless that has been done."""
        item = self.listing.items[index]
        return self.samples_of(item, item.problem or self._probe(item.location), draw)

    def samples_of(self, item: Item, source: Source | Rejected, draw: int = 0) -> list[Sample]:
        """Raise `Rejected` if it has none. Without a seed, `draw` decides the crop and flip."""
        if isinstance(source, Rejected):
            raise source.about(item.source)
        settings = self.settings_of(item)
        # Seeded by content, so that renaming or reordering files keeps their crops.
        seed = str(draw) if self.seed is None else f"{self.seed} {source.sha256}"
        try:
            clips = plan_clips(source.info, settings, seed)
            decoder = choose_decoder(source.info, settings.decoder)
        except Rejected as error:
            raise error.about(item.source) from error
        caption = final_caption(item.caption, settings)
        orders = shuffled_captions(item, settings, self.seed)
        return [
            Sample(
                item=item,
                settings=settings,
                source=source,
                clip=clip,
                decoder=decoder,
                caption=caption,
                shuffled_captions=orders,
            )
            for clip in clips
        ]

    def _probe(self, location: Location) -> Source | Rejected:
        if location not in self.probes:
            self.probes[location] = try_probe(location)
        return self.probes[location]
