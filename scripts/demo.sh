#!/usr/bin/env bash
# Usage: scripts/demo.sh [FOLDER [FLAG...]]
# Set up .venv and run the main job on two CPU ranks, with a small model, on generated clips or on
# those in FOLDER. The result and its report go to demo/out. Its latents are not for training.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

clips=${1:-$REPOSITORY/demo/clips}
if [ $# -gt 0 ] && [ ! -d "$clips" ]; then
    echo "error: $clips is not a folder. Usage: scripts/demo.sh [FOLDER [FLAG...]]" >&2
    exit 2
fi
setup --requirement requirements.txt
[ $# -gt 0 ] || PYTHONPATH=$REPOSITORY python "$REPOSITORY/scripts/make_demo_clips.py" "$clips"

torchrun --standalone --nproc_per_node=2 "$REPOSITORY/prepare_dataset.py" \
    --model_id demo --device cpu \
    --data_root "$clips" --output_dir "$REPOSITORY/demo/out" \
    --resolutions 112 --ar_buckets 3:4 1 3:2 --frame_buckets 9 17 \
    --save_latents_and_embeddings "${@:2}"

# A dry run leaves nothing to report on.
[[ " $* " == *" --dry"[_-]"run "* ]] ||
    PYTHONPATH=$REPOSITORY python -m latentprep report "$REPOSITORY/demo/out"
