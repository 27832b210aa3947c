#!/bin/bash
# sbatch launch/slurm.sbatch RUN JOB [--config FILE] [--job.* ...]
#
# Ranks on GPU nodes and loaders on CPU nodes, as one heterogeneous job. Both get the same arguments,
# so the trainer's options go in FILE. Edit the two lines of resources to suit your cluster.
#
#SBATCH --job-name=stoker --time=24:00:00 --requeue --signal=B:USR1@30 --open-mode=append
#SBATCH --partition=gpu --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32
#SBATCH hetjob
#SBATCH --partition=cpu --nodes=2 --ntasks-per-node=1 --cpus-per-task=32
set -euo pipefail

run=${1:?usage: sbatch slurm.sbatch RUN JOB [--config FILE] [--job.* ...]}
shift
keys=${STOKER_KEYS:-$HOME/.config/stoker/keys}
stoker keygen "$keys"

# Ports are derived from the Slurm job id, because other jobs may share these nodes.
rendezvous_port=$((20000 + SLURM_JOB_ID % 5000))
loader_port=$((rendezvous_port + 5000))
loaders=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1" | sed "s|.*|tcp://&:$loader_port|" | paste -sd,)

# Signals go to the ranks and never to srun, which on SIGTERM would kill them before they save.
# shellcheck disable=SC2317  # the traps call it
stop_ranks() {
    squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format="%i %j" | awk '$2 == "ranks" { print $1 }' |
        xargs --no-run-if-empty scancel --signal=TERM
}
out_of_time=false
ended=false
trap 'out_of_time=true; stop_ranks' USR1 # a step or a save has taken longer than --time_limit allowed for
trap 'ended=true' TERM # pre-empted or cancelled: Slurm signals the ranks itself, and this script must outlive their save

# Whatever the cluster's KillOnBadExit and WaitTime, a task that exits must not end the others:
# they are the remaining loader hosts, or ranks that are still saving.
independent=(--kill-on-bad-exit=0 --wait=0)

srun --het-group=1 --job-name=loaders --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_1" "${independent[@]}" \
    python -m loader_workers "$@" --bind "tcp://0.0.0.0:$loader_port" --keys "$keys" \
    --workers "$SLURM_CPUS_PER_TASK_HET_GROUP_1" --metrics.host 0.0.0.0 &

# The ranks exit 90 s before the job's end, since Slurm may send its signal up to 60 s early.
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e | sort -n | sed -n 1p)
limit=()
if [[ $end =~ ^[0-9]+$ ]] && ((seconds = end - EPOCHSECONDS - 90, seconds > 0)); then
    limit=(--time_limit "${seconds}s")
fi

from_status() {
    python -c 'import json, sys; print(json.load(open(sys.argv[1]))[sys.argv[2]])' "$run/status.json" "$1" 2>/dev/null || :
}
newest_checkpoint() {
    local checkpoints=("$run"/checkpoints/step-*)
    if [[ -e ${checkpoints[-1]} ]]; then echo "${checkpoints[-1]##*-}"; else echo 00000000; fi
}
first_checkpoint=$(newest_checkpoint)
last_update=$(from_status updated)

# With the store that torchrun shares by default, a restarted node cannot rejoin the rendezvous.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# How long torchrun lets the ranks save after SIGTERM. torch 2.11 ignores this and allows 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}
srun --het-group=0 --job-name=ranks --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_0" "${independent[@]}" \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES_HET_GROUP_0" --nproc-per-node="${STOKER_RANKS:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$SLURMD_NODENAME:$rendezvous_port" --rdzv-id="$SLURM_JOB_ID" \
    -m trainer.main "$@" --out "$run" --loaders.connect "$loaders" --keys "$keys" --metrics.host 0.0.0.0 \
    "${limit[@]}" &
ranks=$!

# A trapped signal ends a wait early, while the ranks are still saving.
while
    status=0
    wait "$ranks" || status=$?
    kill -0 "$ranks" 2>/dev/null
do :; done

# After --time_limit the status is 0, or torchrun would restart the ranks. It is not if the mirror is
# incomplete, or if the last attempt had no time for a step. One that was still starting has written no
# status.json, and has ended at most 60 s before its limit.
if ((status == 0)); then
    out_of_time=false
elif ((${#limit[@]} && EPOCHSECONDS >= end - 90 - 60)); then
    out_of_time=true
fi
if [[ $(from_status stopped_by) == --time_limit && $(from_status updated) != "$last_update" ]]; then
    out_of_time=true
fi
if $out_of_time && ! $ended; then
    if [[ $(newest_checkpoint) == "$first_checkpoint" ]]; then
        echo "error: this job has saved no new step, so it is not requeued; raise --time" >&2
        exit 1
    fi
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
