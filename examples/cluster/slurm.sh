#!/bin/bash
# sbatch slurm.sh EXPERIMENT.toml OUT; submit it again to resume. OUT must be on a shared disk.
# Submit it with a Python 3.14 environment active that has Lowlands, and that every node can read.
# The nodes are exclusive, since `ray symmetric-run` stops every Ray process on a node when it exits.
#SBATCH --job-name=lowlands
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
set -euo pipefail
experiment=$1 out=$2

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0 RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT=300
head=$SLURMD_NODENAME # this script's own node, so that it can signal the driver

command=(lowlands run "$experiment" --out "$out")
[ ! -e "$out/manifest.json" ] || command=(lowlands resume "$out" --experiment "$experiment")

# Five minutes before the time limit, signal only the driver, which needs Ray while it saves.
pid_file=$(mktemp)
trap 'rm -f "$pid_file"' EXIT
trap 'kill -TERM "$(cat "$pid_file")" || true' USR1

srun ray symmetric-run --address "$head:6379" --min-nodes "$SLURM_JOB_NUM_NODES" \
    --num-cpus "$SLURM_CPUS_PER_TASK" -- \
    sh -c 'echo $$ > "$0"; exec "$@"' "$pid_file" "${command[@]}" --address "$head:6379" &
step=$!

# A trap runs only while the shell is in `wait`, and ends that wait early.
while kill -0 "$step" 2> /dev/null; do wait "$step" || true; done
wait "$step"

# `ray symmetric-run` exits with 0 even when Ray did not start.
grep -q '"status": "finished"' "$out/manifest.json"
