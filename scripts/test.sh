#!/usr/bin/env bash
# Set up .venv, then lint, check types and test. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

setup --editable '.[dev]'
cd "$REPOSITORY"
ruff check .
ruff format --check --quiet .
mypy
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile "$@"
