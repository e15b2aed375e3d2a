"""The flags that say what belongs to each listed file. A new one is one more field here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from latentprep.core import values
from latentprep.core.errors import UsageError
from latentprep.core.flags import flag, flags_of
from latentprep.sources.item import Role

_EXCLUSIVE = (("mask_column", "mask_dir", "alpha_mask"), ("control_column", "control_dir"))
_NEED_A_TABLE = ("mask_column", "control_column", "reference_column")

PARTNER_GROUP = "masks, control and references"
_partner_flag = partial(flag, group=PARTNER_GROUP)


@dataclass(frozen=True, kw_only=True, slots=True)
class ListingOptions:
    mask_column: str | None = _partner_flag(
        values.NAME, "the table's column of loss masks: pictures or videos, white where trained"
    )
    mask_dir: Path | None = _partner_flag(values.FOLDER, "loss masks, with their samples' stems")
    alpha_mask: bool = _partner_flag(values.SWITCH, "each sample's alpha channel is its loss mask")
    control_column: str | None = _partner_flag(
        values.NAME, "the table's column of control media, which is aligned with its sample"
    )
    control_dir: Path | None = _partner_flag(
        values.FOLDER, "control media, with their samples' stems"
    )
    reference_column: Sequence[str] = _partner_flag(
        values.NAME,
        "a column of references, which keep their own shape; repeatable, and a cell may be a list",
        default=(),
        repeatable=True,
    )
    reference_dir: Sequence[Path] = _partner_flag(
        values.FOLDER,
        "references, with their samples' stems, or as STEM_0, STEM_1 and so on; repeatable",
        default=(),
        repeatable=True,
    )

    def __post_init__(self) -> None:
        given = self.given()
        for group in _EXCLUSIVE:
            if len(both := [name for name in group if name in given]) > 1:
                raise UsageError(f"--{both[0]} and --{both[1]} choose the same thing. Remove one.")

    def given(self) -> dict[str, Any]:
        return {name: value for name in flags_of(self) if (value := getattr(self, name))}

    def refuse_columns(self, layout: str) -> None:
        """Stop if a flag needs a table, for inputs that have none."""
        if name := next((name for name in _NEED_A_TABLE if name in self.given()), None):
            raise UsageError(
                f"--{name} needs a table with columns, and the inputs are {layout}. Give "
                "--data_root and --dataset_file, or remove the flag."
            )

    def partner_columns(self) -> dict[Role, Sequence[str]]:
        return _by_role(self.mask_column, self.control_column, self.reference_column)

    def partner_folders(self) -> dict[Role, Sequence[Path]]:
        return _by_role(self.mask_dir, self.control_dir, self.reference_dir)

    def gives(self, role: Role) -> bool:
        is_alpha = role == "mask" and self.alpha_mask
        return is_alpha or role in self.partner_columns() or role in self.partner_folders()


def _by_role(mask: Any, control: Any, references: Sequence[Any]) -> dict[Role, Sequence[Any]]:
    listed: dict[Role, Sequence[Any]] = {"mask": [mask], "control": [control]}
    listed["reference"] = references
    return {role: found for role, found in listed.items() if any(found)}


NO_OPTIONS = ListingOptions()
