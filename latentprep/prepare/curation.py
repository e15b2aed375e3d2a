"""Which samples the user wants left out: --drop and --exclude."""

from dataclasses import dataclass

from latentprep.core.errors import Reason


@dataclass(frozen=True, kw_only=True)
class Curation:
    faults: tuple[Reason, ...] = ()  # to drop
    excluded_ids: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.faults or self.excluded_ids)

    @property
    def needs_statistics(self) -> bool:
        return any(one in self.faults for one in (Reason.BLACK, Reason.FROZEN, Reason.DUPLICATE))
