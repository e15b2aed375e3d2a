"""benchmarks.trivial of any release, which also prints each wait for another rank's message."""

import runpy
import time
from importlib import import_module
from pathlib import Path
from typing import Any

_PACKAGE = "engine" if Path("latentprep/engine").is_dir() else "run"
Ranks = import_module(f"latentprep.{_PACKAGE}.ranks").Ranks
_receive = Ranks.receive


def _timed_receive(ranks: Any, name: str, **options: Any) -> Any:
    start = time.perf_counter()
    value = _receive(ranks, name, **options)
    if ranks.rank and name != "settings":  # until then, rank 0 is still importing
        print(f"waited {time.perf_counter() - start}", flush=True)
    return value


if __name__ == "__main__":
    Ranks.receive = _timed_receive
    runpy.run_module("benchmarks.trivial", run_name="__main__")
