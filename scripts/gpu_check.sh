#!/usr/bin/env bash
# Usage: scripts/gpu_check.sh [FOLDER]
# Check and time the CUDA path, with no network. Every step runs, even after one has failed.
#   STEPS           by default "job tests benchmark". The job runs on FOLDER, or on generated clips.
#                   The step "compile" tests --compile.
#   BENCHMARK       flags of `python -m benchmarks.vae cuda`, by default for three VAEs in bf16.
#                   Empty, it takes every VAE, fp32 too, and diffusers under torch.compile.
#   LIMIT           seconds for all the steps together, by default 590. 0 is no limit.
#   CHECKED_DEVICE  cpu rehearses it with small frames, in Triton's interpreter.
#   PYTHON          by default .venv's, or else python3. It needs the dev extra, or the wheels that
#                   scripts/pack_gpu_kit.py puts into gpu_kit/.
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
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" gpu_kit/*.whl
    export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
fi
limit=${LIMIT:-590}
read -ra benchmark <<<"${BENCHMARK---families Wan CogVideoX Flux --dtypes bf16 --sides torch triton}"
tests=(-m pytest -q -p no:cacheprovider tests/models/test_fast_cuda.py)
if [[ $CHECKED_DEVICE == cpu ]]; then
    export TRITON_INTERPRET=1
    benchmark+=(--device cpu --families Qwen-Image)
else
    "$python" -c 'import sys, torch
torch.cuda.is_available() or sys.exit("error: torch finds no CUDA device here, so nothing was checked.")'
fi

failed=()
step() { # takes Python's arguments
    echo "== $name, from second $SECONDS"
    local left=$((limit == 0 ? 0 : limit > SECONDS ? limit - SECONDS : 1))
    timeout --kill-after=5 "$left" "$python" "$@" || failed+=("$name (status $?)")
}
for name in ${STEPS:-job tests benchmark}; do
    case $name in
    job) step -m benchmarks.seeded_job "$CHECKED_DEVICE" ${clips:+"$clips"} ;;
    tests) step "${tests[@]}" -k "not test_compiled" ;;
    benchmark) step -m benchmarks.vae cuda "${benchmark[@]}" ;;
    compile) step "${tests[@]}" -k test_compiled ;;
    *) failed+=("$name (no such step)") ;;
    esac
done

if ((${#failed[@]})); then
    echo "error: these failed: ${failed[*]}" >&2
    echo "Status 124 means out of time. Name that step alone in STEPS, or set LIMIT=0." >&2
    exit 1
fi
echo "== All passed, in $SECONDS s."
