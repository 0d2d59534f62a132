#!/bin/bash
# sbatch examples/slurm.sh RUN_DIR train.py [ARGUMENTS...]
# Trains on two nodes, saves five minutes before the time limit, and queues itself again.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run_dir=$1
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# How long torchrun lets the ranks save after it has passed a signal on. Its default is 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

status() { onward status "$run_dir" --json 2>/dev/null; }
step() { status | grep -o '"step": [0-9]*' | head -n 1; }
step_before=$(step)

srun torchrun \
    --nnodes="$SLURM_NNODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:${PORT:-29400}" --rdzv-id="$SLURM_JOB_ID" \
    --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 \
    "$@"
code=$?

# torchrun's exit code is the same for a signal and for a bug. The run folder knows which it was.
if [[ $(status) == *'"state": "interrupted", "detail": "SIGUSR1"'* && $(step) != "$step_before" ]]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
