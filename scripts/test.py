"""Set up .venv, then lint, check types and layers, and test. Arguments go to pytest."""

import sys

from environment import REPOSITORY, run, set_up

if __name__ == "__main__":
    python = set_up(for_tests=True)
    for check in ("ruff check .", "ruff format --check --quiet .", "mypy"):
        run(python, "-m", *check.split(), cwd=REPOSITORY)
    run(python.with_stem("lint-imports"), cwd=REPOSITORY)
    pytest = "pytest", "--numprocesses=2", "--dist=loadfile", *sys.argv[1:]
    run(python, "-m", *pytest, cwd=REPOSITORY, OMP_NUM_THREADS="1")
