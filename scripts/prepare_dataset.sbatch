#!/usr/bin/env bash
# Usage, from the repository: sbatch [--nodes N | --array 0-M] scripts/prepare_dataset.sbatch \
#     DATA_ROOT OUTPUT_DIR [FLAG...]
# One job over all its nodes, with a rank for each GPU, or NUM_RANKS on each node. As an array, each
# task writes OUTPUT_DIR/shard-I, and `latentprep merge` joins them. A requeued job resumes.
#SBATCH --job-name=latentprep
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so its own path says nothing.
repository=${LATENTPREP_DIR:-${SLURM_SUBMIT_DIR:?Start this with sbatch.}}
if [ $# -lt 2 ] || [[ $1 == -* || $2 == -* ]] || [ ! -f "$repository/prepare_dataset.py" ]; then
    echo "Usage: sbatch scripts/prepare_dataset.sbatch DATA_ROOT OUTPUT_DIR [FLAG...]" >&2
    echo "Submit it from the repository, or set LATENTPREP_DIR to that." >&2
    exit 2
fi
[ -n "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] || PATH=$repository/.venv/bin:$PATH

output=(--output_dir "$2")
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    # To redo some tasks of a larger array, set NUM_SHARDS to its size.
    count=${NUM_SHARDS:-$((SLURM_ARRAY_TASK_MAX + 1))}
    output=(--output_dir "$2/shard-$SLURM_ARRAY_TASK_ID" --shard "$SLURM_ARRAY_TASK_ID/$count")
fi
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

exec srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${NUM_RANKS:-gpu}" \
    --max-restarts="${MAX_RESTARTS:-2}" --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${hosts%%$'\n'*}:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    "$repository/prepare_dataset.py" --data_root "$1" "${output[@]}" \
    --save_latents_and_embeddings "${@:3}"
