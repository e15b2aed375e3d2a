#!/usr/bin/env bash
# Usage: scripts/prepare_dataset.sh DATA_ROOT OUTPUT_DIR [FLAG...]
# Write latents and embeddings on one node, with a rank for each GPU, or NUM_RANKS ranks.
# It uses .venv if there is one and no other environment is active.
set -euo pipefail
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [ $# -lt 2 ] || [[ $1 == -* || $2 == -* ]]; then
    echo "Usage: scripts/prepare_dataset.sh DATA_ROOT OUTPUT_DIR [FLAG...]" >&2
    exit 2
fi
[ -n "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] || PATH=$repository/.venv/bin:$PATH
ranks=${NUM_RANKS:-$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')}

exec torchrun --standalone --nproc_per_node="$ranks" "$repository/prepare_dataset.py" \
    --data_root "$1" --output_dir "$2" --save_latents_and_embeddings "${@:3}"
