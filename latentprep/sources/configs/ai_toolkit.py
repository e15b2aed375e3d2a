"""ai-toolkit's job file, which is recognised only to say what to do instead."""

from pathlib import Path
from typing import Any

from latentprep.core.errors import UsageError
from latentprep.core.systems import command_line


def refuse(document: Any, config: Path) -> None:
    """Raise if it is one."""
    try:
        process = document["config"]["process"][0]
        dataset = dict(next(iter(process.get("datasets", ())), {}))
    except (LookupError, TypeError, AttributeError, ValueError):
        return  # it is something else, and the caller says so
    raise UsageError(
        f"{config}: is a job of ai-toolkit, whose buckets and cache are not supported. Give each "
        f"of its datasets with flags in place of --dataset_config, as in:\n{_flags(dataset)}"
    )


def _flags(dataset: dict[str, Any]) -> str:
    sides = dataset.get("resolution", 512)
    words = ["--data_root", dataset.get("folder_path", "DIR")]
    words += ["--resolutions", *(sides if isinstance(sides, list) else [sides])]
    for key, flag in ("mask_path", "--mask_dir"), ("num_frames", "--frame_buckets"):
        words += [flag, dataset[key]] if dataset.get(key) else []
    return command_line(list(map(str, words)))
