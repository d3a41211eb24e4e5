#!/usr/bin/env bash
# Starts a Teletensor server for each task, and runs a client that finds them all:
#
#   sbatch --ntasks 4 --gpus-per-task 1 deploy/teletensor.sbatch CLIENT [ARGUMENT]...
#
# The client gets one more argument, file://FOLDER, for RpcOptions::set_init_method, and the job's
# token in TELETENSOR_TOKEN. Submit from a folder that the nodes share, with teletensor on the path.
# SERVE_FLAGS adds flags to each server. The wheel's teletensor, in an environment with PyTorch, hosts
# the GPUs that Slurm gives its task in CUDA_VISIBLE_DEVICES. Any other hosts every GPU that it can
# open, so tasks on one node then get a GPU each only where Slurm has ConstrainDevices=yes.
#SBATCH --job-name=teletensor
set -euo pipefail
[ $# -gt 0 ] || { echo "give the client's command after the script's name" >&2; exit 2; }

tasks=${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES}
workers=$(mktemp -d "$PWD/teletensor-$SLURM_JOB_ID-XXXX")
TELETENSOR_TOKEN=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')
export TELETENSOR_TOKEN
# Since Slurm 22.05, srun does not take this over from the job by itself.
[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# The job has its own list of tokens, or those added to the user's other servers would get in.
# shellcheck disable=SC2016 # Each task's own shell expands these.
srun --ntasks "$tasks" --kill-on-bad-exit bash -c '
    exec teletensor serve --listen 0.0.0.0:0 --no-store --saved-tokens "$0/tokens.json" \
        --name "task-$SLURM_PROCID" --announce "$0" ${SERVE_FLAGS:-}' "$workers" &
servers=$!
# Ctrl+C is what stops a server at once and in good order.
trap 'scancel --quiet --signal=INT "$SLURM_JOB_ID" || true; wait; rm -r "$workers"' EXIT

until [ "$(find "$workers" -name '*.toml' | wc -l)" -ge "$tasks" ]; do
    kill -0 $servers 2>/dev/null || { echo "a server did not start" >&2; exit 1; }
    sleep 0.2
done
"$@" "file://$workers"
