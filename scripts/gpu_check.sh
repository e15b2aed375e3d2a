#!/usr/bin/env bash
# Run the CUDA tests, then print the CUDA table for docs/encoders.md. Nothing is downloaded, so the
# dev extra must be installed for $PYTHON: by default .venv's Python, or else python3.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

default=$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)
python=${PYTHON:-$default}
export HF_HUB_OFFLINE=1

"$python" -c 'import sys, torch
torch.cuda.is_available() or sys.exit("error: torch finds no CUDA device here, so nothing was checked.")'
"$python" -m pytest -q tests/test_fast_cuda.py
"$python" -m benchmarks.vae cuda
