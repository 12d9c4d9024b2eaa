#!/usr/bin/env bash
# Train under Slurm, across pre-emptions and time limits. From the project's folder:
#   sbatch --nodes 4 --gpus-per-node 8 --time 24:00:00 launch/slurm.sbatch CONFIG [key=value ...]
# The warning signal comes 600 s before the limit, which must hold one step and one checkpoint.
# --mem=0 asks for all of a node's memory, which --exclusive alone does not.
#SBATCH --job-name=rlhf-trainer
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -uo pipefail

HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export HEAD NODES="$SLURM_JOB_NUM_NODES" PORT="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM  # pre-empted or cancelled: the ranks have had the signal too, and need time to save

# Slurm runs a copy of this file, so its neighbour is found from the working directory.
srun "${LAUNCH_DIR:-launch}/multi_node.sh" "$@" &
job=$!
while kill -0 "$job" 2>/dev/null; do wait "$job"; done  # each signal cuts a wait short
wait "$job"
status=$?

if $out_of_time && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
