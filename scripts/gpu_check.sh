#!/usr/bin/env bash
# Usage: [CHECKED_DEVICE=cpu] [STEPS="job tests benchmark"] scripts/gpu_check.sh [FOLDER]
# Run the main job on FOLDER or on generated clips, the CUDA tests, and the benchmark of each back
# end in bf16, with no network and within 10 minutes. Every step runs, even after one has failed.
# Two more steps want a run each: STEPS=fp32, and STEPS=compiled for diffusers under torch.compile.
# CHECKED_DEVICE=cpu rehearses it with small frames, in Triton's interpreter. $PYTHON, by default
# .venv's or else python3, needs the dev extra or the wheels that scripts/pack_gpu_kit.py puts into
# gpu_kit/.
set -euo pipefail
clips=${1:+$(realpath "$1")}
cd "$(dirname "${BASH_SOURCE[0]}")/.."

default=$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)
python=${PYTHON:-$default}
export CHECKED_DEVICE=${CHECKED_DEVICE:-cuda} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export PYTHONWARNINGS="error:The fast encoder failed"

if compgen -G 'gpu_kit/*.whl' >/dev/null; then
    site=$(mktemp -d)
    trap 'rm -r "$site"' EXIT
    "$python" -m pip install --quiet --no-index --no-deps --target "$site" gpu_kit/*.whl
    export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
fi
benchmark=(-m benchmarks.vae cuda)
if [[ $CHECKED_DEVICE == cpu ]]; then
    export TRITON_INTERPRET=1
    benchmark+=(--device cpu --families Qwen-Image)
else
    "$python" -c 'import sys, torch
torch.cuda.is_available() or sys.exit("error: torch finds no CUDA device here, so nothing was checked.")'
fi

failed=()
step() { # NAME, the second of this script by which it must end, and Python's arguments
    echo "== $1, from second $SECONDS"
    timeout --kill-after=5 "$(($2 > SECONDS ? $2 - SECONDS : 1))" "$python" "${@:3}" ||
        failed+=("$1 (status $?)")
}
for name in ${STEPS:-job tests benchmark}; do
    case $name in
    job) step job 150 -m benchmarks.seeded_job "$CHECKED_DEVICE" ${clips:+"$clips"} ;;
    tests) step tests 400 -m pytest -q -p no:cacheprovider tests/models/test_fast_cuda.py ;;
    benchmark) step benchmark 580 "${benchmark[@]}" --dtypes bf16 --sides torch triton ;;
    fp32) step fp32 580 "${benchmark[@]}" --dtypes fp32 --sides torch triton ;;
    compiled) step compiled 580 "${benchmark[@]}" --dtypes bf16 --sides triton compiled-stock ;;
    *) failed+=("$name (no such step)") ;;
    esac
done

if ((${#failed[@]})); then
    echo "error: these failed, where 124 means out of time: ${failed[*]}" >&2
    exit 1
fi
echo "== All passed, in $SECONDS s."
